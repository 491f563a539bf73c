"""A grant opens one channel to an audience, or to all guests. An audience is the guests that have the same channels.

The agent works the grants out. HAProxy, the responder and every report only look them up.
"""

from collections.abc import Container, Iterable, Mapping, Set

from doorstep.common.contracts.identity import Identity
from doorstep.common.model.channels import EVERYONE

# A name that no channel may take on port 80 has this in place of a listener.
NO_CHANNEL = "-"


def grant_to(listener: str, audience: str) -> str:
    return f"{listener}/{audience}"


def checked(listener: str) -> str:
    """The map of grants has this key for each channel whose backends HAProxy is to check."""
    return f"checked/{listener}"


def kind_at(port: int, audience: str) -> str:
    """The map says under this key what the audience speaks on a TCP port: http, tcp, or tls if a name decides."""
    return f"{port}/{audience}"


def route_at(port: int, audience: str, name: str) -> str:
    """The map has a listener under this key. A channel with no names has the empty one."""
    return f"{port}/{audience}/{name}"


def grants_for(listener: str, guest: Identity) -> tuple[str, str]:
    """Return the grants of which either would open the channel to the guest."""
    return grant_to(listener, EVERYONE), grant_to(listener, guest.audience)


def is_granted(grants: Container[str], listener: str, guest: Identity) -> bool:
    return any(map(grants.__contains__, grants_for(listener, guest)))


def by_listener(grants: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for grant in grants:
        found.setdefault(grant.partition("/")[0], []).append(grant)
    return found


def without(grants: Mapping[str, str], listeners: Set[str]) -> dict[str, str]:
    """Leave out the grants of these listeners, and their other keys."""
    return {key: value for key, value in grants.items() if listeners.isdisjoint(key.split("/")[:2])}
