"""The agent gives the responder this table, and gets counters in return.

An update is one line of JSON, {SECTION: {KEY: value, or null to remove it}}, with "reset": true if it
replaces the whole table. The agent sends updates over a socket, and appends them to a file for the
responder's next start. Readers ignore keys that they do not know.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import msgspec
from msgspec import Struct, field

from doorstep.common.contracts.identity import Identity
from doorstep.common.contracts.paths import PASSWORDS
from doorstep.common.model.difference import edits
from doorstep.common.model.policy import Policy


class InboundSettings(Struct, frozen=True):
    listen: tuple[str, int]
    # These are in PEM.
    certificate: str
    callers_ca: str


class ResponderSettings(Struct, frozen=True):
    namespace: str
    ipv6: bool
    uid: int
    gid: int
    metadata_dir: str
    access_log: str
    trunk_links: bool
    long_polls: int
    udp_flows: int
    access_log_lines: int = 0
    # This is the folder of posted passwords.
    passwords: str = PASSWORDS
    nova_concurrency: int = 1
    # A request waits this long for a place at Nova.
    nova_seconds: int = 1
    aliases: tuple[str, ...] = ()
    audit: bool = False
    # This is None on a host with no issuer.
    tokens_per_minute: int | None = None
    has_resolver: bool = False
    inbound: InboundSettings | None = None


class GuestEntry(Identity, frozen=True, kw_only=True):
    # The ports that may see each other's trunks share this key.
    vm: str | None = field(name="machine")
    # Each pair is a slot and the guest's address for which it stands.
    slots: tuple[tuple[int, str], ...]
    # There are two of each while the shared secret is being rotated. Tokens are issued under the first key.
    signatures: tuple[str, ...] = ()
    token_keys: tuple[str, ...] = ()
    policy: Policy = Policy()
    # The boot window closes at this uptime of the host, or never.
    window_end: int | None = None
    # The hypervisor vouches for the port, and it is no subport.
    is_own_nic: bool = False
    # This address follows from the port's MAC.
    link_local: str = ""


class SubportEntry(Struct, frozen=True):
    port_id: str
    mac_address: str | None
    segmentation_type: str
    segmentation_id: int
    network_id: str | None
    cidrs: tuple[str, ...] | None
    mtu: int | None


class TrunkDetails(Struct, frozen=True):
    trunk_id: str | None
    sub_ports: tuple[SubportEntry, ...]


class TrunkEntry(Struct, frozen=True):
    mac_address: str | None
    port_id: str
    trunk_details: TrunkDetails


class TrunksDocument(Struct, frozen=True):
    """Guests get this from /doorstep/v1/trunks, with its keys in this order."""

    trunks: tuple[TrunkEntry, ...]


class ChannelEntry(Struct, frozen=True):
    name: str
    protocol: str
    port: int
    description: str
    # Only a `udp` or `dns` channel has any, since HAProxy carries the others.
    servers: tuple[tuple[str, int], ...] = ()
    proxy_protocol: bool = False
    idle_timeout: int = 0
    health_check_port: int | None = None
    needs_lease: bool = True
    last_port: int | None = None
    names: tuple[str, ...] = ()
    balance: str = "instance"
    announces: str = ""
    # Only an inbound channel has any.
    callers: tuple[str, ...] = ()

    @property
    def ports(self) -> range:
        return range(self.port, (self.last_port or self.port) + 1)


class Table(Struct, frozen=True):
    settings: ResponderSettings
    # These four are by guest key, by VM, by listener and by grant.
    guests: Mapping[str, GuestEntry]
    trunks: Mapping[str, TrunksDocument]
    channels: Mapping[str, ChannelEntry]
    grants: Mapping[str, str]


class Update(Struct, frozen=True, omit_defaults=True):
    reset: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    guests: dict[str, GuestEntry | None] = field(default_factory=dict)
    trunks: dict[str, TrunksDocument | None] = field(default_factory=dict)
    channels: dict[str, ChannelEntry | None] = field(default_factory=dict)
    grants: dict[str, str | None] = field(default_factory=dict)
    # A renewal has only this, the lease's end. It gets no answer, and is not saved.
    lease: float | None = None

    @classmethod
    def between(cls, before: Table | None, after: Table) -> Self:
        """Return the update that turns one table into the other. With none before, it is a reset."""
        old = before or Table(after.settings, {}, {}, {}, {})
        return cls(
            reset=before is None,
            settings={} if before and before.settings == after.settings else msgspec.structs.asdict(after.settings),
            guests=edits(old.guests, after.guests),
            trunks=edits(old.trunks, after.trunks),
            channels=edits(old.channels, after.channels),
            grants=edits(old.grants, after.grants),
        )

    def encode(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> Self:
        return msgspec.json.decode(line, type=cls)


class UdpBackend(Struct, frozen=True):
    address: tuple[str, int]
    up: bool


class UdpCounters(Struct, frozen=True):
    flows: int
    to_backends: int
    to_guests: int
    refused: int
    evicted: int
    backends: tuple[UdpBackend, ...]
    # This says why the channel does not listen, if it does not.
    failure: str = ""


class Usage(NamedTuple):
    # These are TCP connections, HTTP requests or UDP flows.
    connections: int = 0
    from_guests: int = 0
    to_guests: int = 0


class Counters(Struct, frozen=True):
    """The responder answers each update with these."""

    version: str
    # This many requests wait for a change.
    waiting: int
    # These are by listener.
    udp: dict[str, UdpCounters]
    # Each resource was at its limit this often.
    limited: dict[str, int] = field(default_factory=dict)
    # Each guard has refused this many requests, and each setting that is off would have stopped this many.
    refused: dict[str, int] = field(default_factory=dict)
    would_stop: dict[str, int] = field(default_factory=dict)
    lease_waits: int = 0
    # These are by PROJECT/LISTENER.
    usage: dict[str, Usage] = field(default_factory=dict)
    # This says why the listener for inbound channels does not listen, if it does not.
    inbound_failure: str = ""
