"""The channels file and the Neutron API share this model of a channel."""

from collections.abc import Mapping
from dataclasses import dataclass, field

METADATA_PORT, DNS_PORT, NTP_PORT, KMS_PORT = 80, 53, 123, 1688
EVERYONE = "*"

ANNOUNCED = {("dns", DNS_PORT): "resolver", ("udp", NTP_PORT): "time server", ("tcp", KMS_PORT): "kms"}


@dataclass(frozen=True, slots=True, order=True)
class Endpoint:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def shifted_from(self, port: int) -> str:
        """Write it as HAProxy takes a server whose port follows the one that the client came to."""
        return f"{str(self).rpartition(':')[0]}:{self.port - port:+d}"

    @property
    def is_name(self) -> bool:
        return ":" not in self.host and not self.host.rpartition(".")[2].isdigit()


@dataclass(frozen=True, slots=True)
class Part:
    """This is a piece of a header's value. Its kind is "text", "placeholder" or "secret"."""

    kind: str
    value: str


@dataclass(frozen=True, slots=True)
class Channel:
    # This is the name in the channels file, or the ID in Neutron.
    id: str
    name: str
    protocol: str
    port: int
    backends: tuple[Endpoint, ...]
    idle_timeout: int
    description: str = ""
    networks: frozenset[str] = field(default_factory=frozenset)
    projects: frozenset[str] = field(default_factory=frozenset)
    proxy_protocol: bool = False
    headers: tuple[tuple[str, tuple[Part, ...]], ...] = ()
    signing_key: str | None = None
    tls: bool = False
    tls_ca: str | None = None
    tls_client_cert: str | None = None
    tls_server_name: str | None = None
    health_check_path: str | None = None
    health_check_port: int | None = None
    # Any project may open this channel of the API.
    shared: bool = False
    balance: str = "instance"
    tls_alpn: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    last_port: int | None = None
    # Each is a method, a space and a path's prefix, which may hold placeholders.
    allow: tuple[str, ...] = ()
    announce: bool = False
    direction: str = "out"
    callers: tuple[str, ...] = ()

    @property
    def is_inbound(self) -> bool:
        return self.direction == "in"

    @property
    def needs_lease(self) -> bool:
        """A VM that is taken for another gains nothing where all may enter, and the backend is told nothing of it."""
        has_placeholder = any(part.kind == "placeholder" for _, parts in self.headers for part in parts)
        has_placeholder |= any("{" in each for each in self.allow)
        # A resolver's answers show which channels the caller has.
        names_caller = self.proxy_protocol or bool(self.signing_key) or has_placeholder or self.protocol == "dns"
        return names_caller or not (self.shared or EVERYONE in self.networks)

    @property
    def transport(self) -> str:
        return "udp" if self.protocol == "udp" else "tcp"

    @property
    def ports(self) -> range:
        """These are on the metadata addresses."""
        return range(0) if self.is_inbound else range(self.port, (self.last_port or self.port) + 1)

    @property
    def tcp_ports(self) -> range:
        return range(0) if self.protocol == "udp" else self.ports

    @property
    def sockets(self) -> list[tuple[str, int]]:
        transports = ("udp", "tcp") if self.protocol == "dns" else (self.transport,)
        return [(transport, port) for transport in transports for port in self.ports]

    @property
    def announces(self) -> str:
        """Guests are told to use it as this, if anything."""
        return ANNOUNCED[self.protocol, self.port] if self.announce else ""

    @property
    def secret_names(self) -> frozenset[str]:
        in_headers = {part.value for _, parts in self.headers for part in parts if part.kind == "secret"}
        return frozenset(in_headers | {self.signing_key} if self.signing_key else in_headers)


@dataclass(frozen=True, slots=True)
class Credentials:
    """These come from the files that a channel or Nova's options name. Certificates are in PEM."""

    secrets: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    ca: bytes | None = None
    client: bytes | None = field(default=None, repr=False)
