"""Decide to whom each channel is open, and what HAProxy and the responder are told of that."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from msgspec import Struct

from doorstep.agent.plan.audiences import Audience
from doorstep.agent.snapshot import Listener
from doorstep.common.contracts.grants import NO_CHANNEL, checked, grant_to, kind_at, route_at
from doorstep.common.contracts.lease import exemption
from doorstep.common.contracts.table import ChannelEntry
from doorstep.common.contracts.troubles import Code, Trouble
from doorstep.common.model.channels import EVERYONE, METADATA_PORT
from doorstep.common.model.clashes import Claims, sharing_a_port


class Access(Struct, frozen=True):
    # These are by audience. Every audience has EVERYONE's too.
    channels: Mapping[str, Sequence[Listener]]
    # An entry of an HAProxy map needs a value, though only the keys of these are read.
    grants: Mapping[str, str]
    # A local guest may use the channels with these listeners.
    used: frozenset[str]
    clashes: tuple[Trouble, ...]


def access(listeners: Sequence[Listener], audiences: Mapping[str, Audience]) -> Access:
    """In a clash the asking NIC's channel wins, and then the host's own file."""
    from_api = {each.channel.id: each for each in listeners if each.from_api}
    to_all = [each for each in listeners if not each.from_api and EVERYONE in each.channel.networks]
    local = [each for each in listeners if not each.from_api and EVERYONE not in each.channel.networks]
    suspects, common = {id(each) for each in sharing_a_port([each.channel for each in listeners])}, Claims()
    for each in to_all:
        common.take(each.channel)
    channels, clashes = {EVERYONE: to_all}, dict[str, Trouble]()
    for key, (project_id, networks, is_guest_there) in audiences.items():
        claims, chosen = Claims(), dict[str, Listener]()
        for number, (network_id, opened) in enumerate(networks):
            offered = [
                each for each in local if network_id in each.channel.networks or project_id in each.channel.projects
            ]
            for each in (*offered, *filter(None, map(from_api.get, sorted(opened)))):
                # Only a network's owner can let callers in, and only to its own VMs' NICs on that network.
                if each.channel.is_inbound and (number or (is_guest_there and each.from_api)):
                    continue
                if each.name not in chosen and id(each.channel) in suspects:
                    if found := common.clash(each.channel) or claims.clash(each.channel):
                        message = f"channel {each.channel.name!r} is not served on network {network_id}: "
                        message += f"channel {found[0].name!r} has {found[1]}"
                        clashes |= (
                            {} if number else {each.name: Trouble(Code.CHANNEL_CLASH, message, each.channel.name)}
                        )
                        continue
                    claims.take(each.channel)
                chosen[each.name] = each
        channels[key] = list(chosen.values())
    grants = {grant_to(each.name, key): "open" for key, own in channels.items() for each in own}
    used = frozenset(each.name for own in channels.values() for each in own if audiences)
    return Access(channels, grants, used, tuple(clashes.values()))


def grants_map(access: Access, aliases: Sequence[str]) -> dict[str, str]:
    """HAProxy's map also says where each connection goes, which channels to check, and which need no lease."""
    entries = dict(access.grants) | dict.fromkeys(map(checked, access.used), "on")
    for audience, own in access.channels.items():
        entries |= {
            exemption(each.name): "on" for each in own if each.name in access.used and not each.channel.needs_lease
        }
        entries |= _routes(own, audience, aliases, access.channels[EVERYONE])
    return entries | {route_at(METADATA_PORT, EVERYONE, name): NO_CHANNEL for name in aliases}


def _routes(
    own: Sequence[Listener], audience: str, aliases: Sequence[str], to_all: Sequence[Listener]
) -> dict[str, str]:
    by_name = {port for each in (*own, *to_all) if each.channel.names for port in each.channel.tcp_ports}
    routes = {}
    for each in own:
        kind = "http" if each.channel.protocol == "http" else "tcp"
        for port in each.channel.tcp_ports:
            routes[kind_at(port, audience)] = "tls" if kind == "tcp" and port in by_name else kind
            names = (name for name in each.channel.names or ("",) if port != METADATA_PORT or name not in aliases)
            routes |= {route_at(port, audience, name): each.name for name in names}
    return routes


def closed_ports(access: Access, down: Set[str]) -> Iterator[tuple[str, int]]:
    """Yield each audience with each TCP port on which it has channels, none of which has a backend that is up."""
    if not down:
        return
    to_all = _states(access.channels[EVERYONE], down)
    states = {audience: _states(own, down) for audience, own in access.channels.items() if audience != EVERYONE}
    is_needed = {port for own in (to_all, *states.values()) for port, is_up in own.items() if is_up}
    for port in sorted({port for own in (to_all, *states.values()) for port in own} - is_needed):
        yield EVERYONE, port
    for audience, own in states.items():
        yield from (
            (audience, port) for port in is_needed & (own | to_all).keys() if not (own.get(port) or to_all.get(port))
        )


def _states(listeners: Iterable[Listener], down: Set[str]) -> dict[int, bool]:
    is_up: dict[int, bool] = defaultdict(bool)
    for each in listeners:
        for port in set(each.channel.tcp_ports) - {METADATA_PORT}:
            is_up[port] |= each.name not in down
    return dict(is_up)


def channel_entries(listeners: Sequence[Listener], used: Set[str]) -> dict[str, ChannelEntry]:
    return {each.name: _entry(each, each.name in used) for each in listeners}


def _entry(listener: Listener, is_used: bool) -> ChannelEntry:
    channel = listener.channel
    is_relayed = channel.protocol in ("udp", "dns")
    return ChannelEntry(
        *(channel.name, channel.protocol, channel.port, channel.description),
        servers=tuple((server.host, server.port) for _, server in listener.servers if is_relayed),
        proxy_protocol=channel.proxy_protocol,
        idle_timeout=channel.idle_timeout,
        health_check_port=channel.health_check_port if is_used and is_relayed else None,
        needs_lease=channel.needs_lease,
        last_port=channel.last_port,
        names=channel.names,
        balance=channel.balance,
        announces=channel.announces,
        callers=channel.callers,
    )
