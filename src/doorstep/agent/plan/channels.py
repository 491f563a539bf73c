"""Decides which channels this host serves, and to whom."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from doorstep.common.contracts.table import Json, grant_to, grant_to_all
from doorstep.common.model.channels import EVERYONE, Channel, Endpoint
from doorstep.common.model.ports import Port

Addresses = Mapping[str, tuple[str, ...]]
# A network, a project, and the IDs of the API channels open on that network.
Audience = tuple[str, str, tuple[str, ...]]


@dataclass(frozen=True, slots=True)
class Credentials:
    """Read from files on this host. Certificates are in PEM."""

    secrets: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    ca: bytes | None = None
    client: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class Listener:
    """A channel as this host serves it."""

    channel: Channel
    from_api: bool
    credentials: Credentials
    # Each backend as written, with one of its addresses.
    servers: tuple[tuple[Endpoint, Endpoint], ...]

    @property
    def name(self) -> str:
        """Changes when the channel becomes another, so that no grant carries over."""
        channel = self.channel
        return f"{channel.protocol}_{channel.port}_{'api' if self.from_api else 'file'}_{channel.id}"

    def is_open_to(self, port: Port) -> bool:
        return _is_open(self, (port.network_id, port.project_id, port.api_channels))


def without_clashes(from_file: Sequence[Channel], from_api: Iterable[Channel]) -> tuple[list[Channel], dict[str, str]]:
    """The API channels that can be served, and why each other cannot. The host's own file wins."""
    taken = {channel.socket: f"channel {channel.name!r} of channels_file" for channel in from_file}
    kept, clashes = [], {}
    for channel in sorted(from_api, key=lambda each: each.id):
        if holder := taken.get(channel.socket):
            clashes[channel.id] = (
                f"API channel {channel.name!r} is not served here: "
                f"{holder} has {channel.transport.upper()} port {channel.port}"
            )
        else:
            taken[channel.socket] = f"API channel {channel.name!r}"
            kept.append(channel)
    return kept, clashes


def servers_of(endpoints: Iterable[Endpoint], addresses: Addresses) -> tuple[tuple[Endpoint, Endpoint], ...]:
    return tuple(
        (endpoint, Endpoint(address, endpoint.port))
        for endpoint in endpoints
        for address in (addresses.get(endpoint.host, ()) if endpoint.is_name else [endpoint.host])
    )


def grants_for(listeners: Sequence[Listener], audiences: frozenset[Audience]) -> dict[str, str]:
    """Only for this host's own networks. HAProxy and the responder look for the keys alone."""
    grants = {}
    for listener in listeners:
        name = listener.name
        if EVERYONE in listener.channel.networks:
            grants[grant_to_all(name)] = "open"
        else:
            grants |= {grant_to(name, *each[:2]): "open" for each in audiences if _is_open(listener, each)}
    return grants


def table_entries(listeners: Sequence[Listener]) -> dict[str, Json]:
    entries = {}
    for listener in listeners:
        channel = listener.channel
        entry: Json = {key: getattr(channel, key) for key in ("name", "protocol", "port", "description")}
        if channel.protocol == "udp":
            entry |= {
                "servers": [[server.host, server.port] for _, server in listener.servers],
                "proxy_protocol": channel.proxy_protocol,
                "idle_timeout": channel.idle_timeout,
                "health_check_port": channel.health_check_port,
            }
        entries[listener.name] = entry
    return entries


def _is_open(listener: Listener, audience: Audience) -> bool:
    network_id, project_id, api_channels = audience
    if listener.from_api:
        return listener.channel.id in api_channels
    return listener.channel.is_open_to(network_id, project_id)
