"""Find the channels that one guest cannot have together. The file, the API and the agent share this."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from doorstep.common.model.channels import EVERYONE, Channel


class Claims:
    """These are the ports and names that one guest's channels have taken."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, int], Channel] = {}
        self._named: dict[tuple[str, int, str], Channel] = {}

    def clash(self, channel: Channel) -> tuple[Channel, str] | None:
        """Return a channel that could not be told from this one, and what they both want."""
        for transport, port in channel.sockets:
            place = f"{transport.upper()} port {port}"
            if (other := self._first.get((transport, port))) and other.protocol != channel.protocol:
                return other, place
            for name in channel.names or ("",):
                if other := self._named.get((transport, port, name)):
                    return other, f"the name {name} on {place}" if name else place
        return None

    def take(self, channel: Channel) -> None:
        for socket in channel.sockets:
            self._first.setdefault(socket, channel)
            self._named |= {(*socket, name): channel for name in channel.names or ("",)}


def first_clash(channels: Sequence[Channel]) -> tuple[Channel, Channel, str] | None:
    """Return the later of two channels that clash, the earlier, and what they both want."""
    claims = Claims()
    for channel in channels:
        if found := claims.clash(channel):
            return channel, *found
        claims.take(channel)
    return None


def sharing_a_port(channels: Sequence[Channel]) -> list[Channel]:
    users = Counter(socket for each in channels for socket in each.sockets)
    return [each for each in channels if any(users[socket] > 1 for socket in each.sockets)]


def in_file(channels: Sequence[Channel]) -> Iterator[tuple[Channel, Channel, str]]:
    """Yield the clashes that the grants show. Only a host sees one between a network's channel and a project's."""
    suspects, granted = sharing_a_port(channels), defaultdict(list)
    for channel in suspects:
        for grant in (*channel.networks, *(f"project {each}" for each in channel.projects)):
            granted[grant].append(channel)
    to_all, claims = granted.pop(EVERYONE, []), Claims()
    yield from filter(None, [first_clash(to_all)])
    for channel in to_all:
        claims.take(channel)
    for channel in (each for each in suspects if EVERYONE not in each.networks and (each.networks or each.projects)):
        if found := claims.clash(channel):
            yield channel, *found
    groups = {tuple(each.name for each in group): group for group in granted.values() if len(group) > 1}
    yield from filter(None, map(first_clash, groups.values()))
