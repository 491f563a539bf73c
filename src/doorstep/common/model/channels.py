"""The channels file and the Neutron API share this model of a channel, and its validation."""

import ipaddress
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from doorstep.common.errors import InputError
from doorstep.common.model import text
from doorstep.common.model.text import shown

PROTOCOLS = ("http", "tcp", "udp")
PLACEHOLDERS = ("instance_id", "project_id", "network_id", "port_id", "guest_address")
EVERYONE = "*"

MAX_CHANNELS = 1000
MAX_BACKENDS = 32
MAX_HEADERS = 32
MAX_HEADER_LENGTH = 1024
MAX_GRANTS = 50_000

_DEFAULT_IDLE_TIMEOUT = {"http": 3600, "tcp": 86400, "udp": 30}
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_HOST_NAME = re.compile(r"([a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9])?\.)*[a-z]([a-z0-9_-]{0,61}[a-z0-9])?\.?")
_HEADER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{[^{}]*\}|[^{}]+|.")
_PATH = re.compile(r"/[A-Za-z0-9/._~=&?-]{0,254}")
_FRAMING_HEADERS = ("connection", "content-length", "transfer-encoding", "upgrade", "te", "trailer", "expect")


class ChannelError(InputError):
    """A key of one channel is wrong."""

    def __init__(self, channel: str, key: str, cause: str) -> None:
        super().__init__(f"channel {shown(channel)}, key {shown(key)}: {cause}")
        self.key = key
        self.cause = cause


@dataclass(frozen=True, slots=True, order=True)
class Endpoint:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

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

    @property
    def needs_lease(self) -> bool:
        """A VM that is taken for another gains nothing where all may enter, and the backend is told nothing of it."""
        has_placeholder = any(part.kind == "placeholder" for _, parts in self.headers for part in parts)
        names_caller = self.proxy_protocol or bool(self.signing_key) or has_placeholder
        return names_caller or not (self.shared or EVERYONE in self.networks)

    @property
    def transport(self) -> str:
        return "udp" if self.protocol == "udp" else "tcp"

    @property
    def socket(self) -> tuple[str, int]:
        """No two channels can share this."""
        return self.transport, self.port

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


def parse_channel(name: str, table: Mapping[str, object], channel_id: str | None = None) -> Channel:
    """Validate one channel's keys. A value of None is the same as a key left out."""
    if not _NAME.fullmatch(name):
        raise ChannelError(name, "name", "must be 1 to 63 letters, digits, '.', '_' or '-'")
    values: dict[str, Any] = {}
    for written, value in table.items():
        key = written.strip().lower().replace("-", "_")
        if key not in _KEYS:
            raise ChannelError(name, written, "is unknown" + text.suggestion(key, _KEYS))
        if key in values:
            raise ChannelError(name, written, "is given twice")
        if value is not None:
            try:
                values[key] = _KEYS[key](value)
            except InputError as error:
                raise ChannelError(name, key, str(error)) from None
    _check_together(name, values)
    values.setdefault("idle_timeout", _DEFAULT_IDLE_TIMEOUT[values["protocol"]])
    if EVERYONE in values.get("projects", ()):
        values["networks"], values["projects"] = frozenset([EVERYONE]), frozenset()
    return Channel(id=channel_id or name, name=name, **values)


def parse_endpoint(value: object, default_port: int | None = None) -> Endpoint:
    """Parse HOST:PORT, where HOST is an address, [an IPv6 address] or a DNS name."""
    written = _string(value).lower()
    host, _, port = written.rpartition(":")
    if default_port and (":" not in written or written.endswith("]")):
        host, port = written, str(default_port)
    if not (host and port.isascii() and port.isdigit() and len(port) <= 5):
        raise InputError(f"{shown(value)} must look like 192.0.2.7:80, [2001:db8::7]:80 or name.example:80")
    bracketed = host.startswith("[") and host.endswith("]")
    if ":" in host and not bracketed:
        raise InputError(f"{shown(value)} needs brackets around its IPv6 address")
    return Endpoint(parse_host(host[1:-1] if bracketed else host), _port(int(port)))


def parse_host(host: str) -> str:
    if len(host) <= 253 and _HOST_NAME.fullmatch(host.lower()):
        return host.lower()
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        raise InputError(f"{shown(host)} is neither an IP address nor a DNS name") from None
    # HAProxy reads the unspecified address as "wherever the client was going".
    if "%" in host or address.is_unspecified or address.is_multicast:
        raise InputError(f"{shown(host)} is not an address that a server can have")
    return str(address)


def _check_together(name: str, values: Mapping[str, Any]) -> None:
    for key in ("protocol", "port", "backends"):
        if key not in values:
            raise ChannelError(name, key, "is required")
    protocol = values["protocol"]
    if protocol != "udp" and values["port"] == 80:
        raise ChannelError(name, "port", "TCP port 80 is reserved for metadata")
    for key, protocols in _ONLY_FOR.items():
        if values.get(key) and protocol not in protocols:
            raise ChannelError(name, key, f"applies to {' and '.join(protocols)} channels, not to {protocol}")
    for key in ("tls_ca", "tls_client_cert", "tls_server_name"):
        if key in values and not values.get("tls"):
            raise ChannelError(name, key, "needs tls = true")
    if values.get("tls") and "tls_server_name" not in values:
        for backend in values["backends"]:
            if not backend.is_name:
                cause = f"is required to verify the certificate of {backend}, which is not a DNS name"
                raise ChannelError(name, "tls_server_name", cause)


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"must be a string, not {shown(value)}")
    return value.strip()


def _integer(value: object, lowest: int, highest: int) -> int:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}", value.strip()):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        raise InputError(f"must be a whole number from {lowest} to {highest}, not {shown(value)}")
    return value


def _port(value: object) -> int:
    return _integer(value, 1, 65535)


def _boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"must be true or false, not {shown(value)}")
    return value


def _protocol(value: object) -> str:
    protocol = _string(value).lower()
    if protocol not in PROTOCOLS:
        raise InputError(f"must be http, tcp or udp, not {shown(value)}")
    return protocol


def _description(value: object) -> str:
    description = _string(value)
    if len(description) > 255:
        raise InputError("must be at most 255 characters")
    return description


def _list(value: object, most: int) -> list[object]:
    if not isinstance(value, list | tuple):
        raise InputError(f"must be a list, such as [{shown(value)}]")
    if len(value) > most:
        raise InputError(f"has {len(value)} entries; the limit is {most}")
    return list(value)


def _backends(value: object) -> tuple[Endpoint, ...]:
    backends = tuple(dict.fromkeys(parse_endpoint(item) for item in _list(value, MAX_BACKENDS)))
    if not backends:
        raise InputError("must name at least one backend")
    return backends


def _grants(value: object) -> frozenset[str]:
    grants = set()
    for item in map(_string, _list(value, MAX_GRANTS)):
        # Keystone writes project IDs as 32 hexadecimal digits, in lower case.
        written = item.lower() if re.fullmatch(r"[0-9A-Fa-f]{32}", item) else item
        grants.add(written if written == EVERYONE else text.identifier(written, "the ID"))
    return frozenset(grants)


def _headers(value: object) -> tuple[tuple[str, tuple[Part, ...]], ...]:
    if not isinstance(value, Mapping):
        raise InputError("must be a table of header names and values")
    if len(value) > MAX_HEADERS:
        raise InputError(f"has {len(value)} entries; the limit is {MAX_HEADERS}")
    headers = {}
    for written, template in value.items():
        name = _string(written)
        folded = name.lower().replace("_", "-")
        if not _HEADER_NAME.fullmatch(name):
            raise InputError(f"{shown(name)} is not a header name of letters, digits, '-' and '_'")
        if folded in _FRAMING_HEADERS or folded.startswith("x-doorstep-"):
            raise InputError(f"{name} is set by Doorstep itself")
        if folded in headers:
            raise InputError(f"{name} is given twice")
        headers[folded] = name, _template(name, template)
    return tuple(headers[folded] for folded in sorted(headers))


def _template(name: str, value: object) -> tuple[Part, ...]:
    # The value is never quoted in a message: it may be a credential written in place.
    if not isinstance(value, str) or not re.fullmatch(rf"[ -~]{{1,{MAX_HEADER_LENGTH}}}", value.strip(" ")):
        raise InputError(f"the value of {name} must be 1 to {MAX_HEADER_LENGTH} printable ASCII characters")
    parts = []
    for piece in _TEMPLATE_PART.findall(value.strip(" ")):
        inside = piece[1:-1].strip()
        if piece in ("{{", "}}"):
            parts.append(Part("text", piece[0]))
        elif piece in ("{", "}"):
            raise InputError(f"the value of {name} has a lone {piece!r}; double it to send it as it is")
        elif not piece.startswith("{"):
            parts.append(Part("text", piece))
        elif inside.lower().startswith("secret:"):
            parts.append(Part("secret", _secret_name(inside.partition(":")[2])))
        elif inside.lower() in PLACEHOLDERS:
            parts.append(Part("placeholder", inside.lower()))
        else:
            hint = text.suggestion(inside, PLACEHOLDERS) or f"; use {', '.join(PLACEHOLDERS)} or secret:NAME"
            raise InputError(f"the value of {name} has an unknown placeholder {shown(piece)}{hint}")
    return tuple(parts)


def _secret_name(value: object) -> str:
    return text.token(_string(value), "the name of a file in secrets_dir,")


def _server_name(value: object) -> str:
    name = _string(value).lower()
    if len(name) > 253 or not _HOST_NAME.fullmatch(name):
        raise InputError(f"{shown(value)} is not a DNS name")
    return name


def _path(value: object) -> str:
    path = _string(value)
    if not _PATH.fullmatch(path):
        raise InputError(f"{shown(value)} must start with '/' and hold only letters, digits and /._~=&?-")
    return path


_KEYS: dict[str, Callable[[object], object]] = {
    "protocol": _protocol,
    "port": _port,
    "backends": _backends,
    "description": _description,
    "networks": _grants,
    "projects": _grants,
    "proxy_protocol": _boolean,
    "headers": _headers,
    "signing_key": _secret_name,
    "tls": _boolean,
    "tls_ca": _secret_name,
    "tls_client_cert": _secret_name,
    "tls_server_name": _server_name,
    "idle_timeout": lambda value: _integer(value, 1, 14 * 86400),
    "health_check_path": _path,
    "health_check_port": _port,
}
_ONLY_FOR = {
    "proxy_protocol": ("tcp", "udp"),
    "headers": ("http",),
    "signing_key": ("http",),
    "tls": ("http", "tcp"),
    "health_check_path": ("http",),
}
