"""Decide to whom each channel is open, and what the responder is told of it."""

from collections.abc import Mapping, Sequence, Set

from doorstep.agent.snapshot import Listener
from doorstep.common.contracts.grants import checked, grant_to, grant_to_all
from doorstep.common.contracts.lease import exemption
from doorstep.common.contracts.table import ChannelEntry
from doorstep.common.model.channels import EVERYONE


def grants(listeners: Sequence[Listener], tenants: Set[tuple[str, str, tuple[str, ...]]]) -> dict[str, str]:
    """Each of `tenants` is a local network, a project with a port on it, and the API channels that are open there."""
    keys = []
    for listener in listeners:
        channel, name = listener.channel, listener.name
        if EVERYONE in channel.networks:
            keys.append(grant_to_all(name))
        elif listener.from_api:
            keys += [grant_to(name, network, project) for network, project, opened in tenants if channel.id in opened]
        else:
            keys += [
                grant_to(name, network, project)
                for network, project, _ in tenants
                if network in channel.networks or project in channel.projects
            ]
    # An entry of an HAProxy map needs a value, though only the keys are read.
    return dict.fromkeys(keys, "open")


def grants_map(grants: Mapping[str, str], channels: Mapping[str, ChannelEntry], used: Set[str]) -> dict[str, str]:
    """HAProxy's map also says which channels it is to check, and which go on without a lease."""
    switches = [*map(checked, used), *(exemption(name) for name in used if not channels[name].needs_lease)]
    return {**grants, **dict.fromkeys(switches, "on")}


def channel_entries(listeners: Sequence[Listener], used: Set[str]) -> dict[str, ChannelEntry]:
    return {each.name: _entry(each, each.name in used) for each in listeners}


def _entry(listener: Listener, is_used: bool) -> ChannelEntry:
    channel = listener.channel
    shown = channel.name, channel.protocol, channel.port, channel.description
    if channel.protocol != "udp":
        return ChannelEntry(*shown, needs_lease=channel.needs_lease)
    servers = tuple((server.host, server.port) for _, server in listener.servers)
    check_port = channel.health_check_port if is_used else None
    return ChannelEntry(*shown, servers, channel.proxy_protocol, channel.idle_timeout, check_port, channel.needs_lease)
