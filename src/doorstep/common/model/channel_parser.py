"""Validate a channel's keys, for the channels file and the Neutron API alike."""

import ipaddress
import re
from collections.abc import Callable, Mapping
from typing import Any

from doorstep.common.errors import InputError
from doorstep.common.model import text
from doorstep.common.model.channels import (
    ANNOUNCED,
    DNS_PORT,
    EVERYONE,
    KMS_PORT,
    METADATA_PORT,
    NTP_PORT,
    Channel,
    Endpoint,
    Part,
)
from doorstep.common.model.text import shown

PROTOCOLS = ("http", "tcp", "udp", "dns")
BALANCES = ("instance", "first", "connection")
PLACEHOLDERS = ("instance_id", "project_id", "network_id", "port_id", "guest_address")

MAX_CHANNELS, MAX_PORTS = 1000, 2000
MAX_BACKENDS = 32
MAX_HEADERS = 32
MAX_HEADER_LENGTH = 1024
MAX_GRANTS = 50_000
MAX_NAMES, MAX_ALLOWED, MAX_RANGE = 64, 32, 100

_DEFAULT_IDLE_TIMEOUT = {"http": 3600, "tcp": 86400, "udp": 30, "dns": 30}
_ALLOWED = re.compile(r"([A-Za-z]{1,20}) +(/[A-Za-z0-9/._~@:=+,{}-]{0,254})")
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
    if values.get("protocol") == "dns":
        values = {"port": DNS_PORT, "backends": (), **values}
    if values.get("direction") == "in":
        return _inbound(name, values, channel_id)
    if values.get("callers"):
        raise ChannelError(name, "callers", 'needs direction = "in"')
    if values.get("allow") == ():
        raise ChannelError(name, "allow", "must not be empty; leave it out to allow everything")
    _check_together(name, values)
    _check_ports(name, values)
    if values.get("last_port") == values["port"]:
        del values["last_port"]
    return _channel(name, values, channel_id)


def _inbound(name: str, values: dict[str, Any], channel_id: str | None) -> Channel:
    for key in ("protocol", "port", "callers"):
        if not values.get(key):
            raise ChannelError(name, key, "is required")
    if values["protocol"] != "tcp":
        raise ChannelError(name, "protocol", "must be tcp for an inbound channel")
    for key in (key for key, value in values.items() if value and key not in _OF_INBOUND):
        raise ChannelError(name, key, "does not apply to an inbound channel")
    return _channel(name, values | {"backends": ()}, channel_id)


def _channel(name: str, values: dict[str, Any], channel_id: str | None) -> Channel:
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
    if protocol != "dns" and not values["backends"]:
        raise ChannelError(name, "backends", "must name at least one backend")
    for key, protocols in _ONLY_FOR.items():
        if values.get(key) and protocol not in protocols:
            raise ChannelError(name, key, f"applies to {' and '.join(protocols)} channels, not to {protocol}")
    if protocol == "tcp" and values.get("names") and values.get("tls"):
        raise ChannelError(name, "tls", "cannot go with names, which leave the guest's own TLS whole")
    for key in ("tls_ca", "tls_client_cert", "tls_server_name", "tls_alpn"):
        if values.get(key) and not values.get("tls"):
            raise ChannelError(name, key, "needs tls = true")
    if values.get("tls") and "tls_server_name" not in values:
        for backend in values["backends"]:
            if not backend.is_name:
                cause = f"is required to verify the certificate of {backend}, which is not a DNS name"
                raise ChannelError(name, "tls_server_name", cause)


def _check_ports(name: str, values: Mapping[str, Any]) -> None:
    protocol, first = values["protocol"], values["port"]
    more = values.get("last_port", first) - first
    if not 0 <= more < MAX_RANGE:
        raise ChannelError(name, "last_port", f"must be from port to {MAX_RANGE - 1} above it")
    if any(backend.port + more > 65535 for backend in values["backends"]):
        raise ChannelError(name, "last_port", "would take a backend's port past 65535")
    if protocol == "dns" and first != DNS_PORT:
        raise ChannelError(name, "port", f"must be {DNS_PORT} for a dns channel")
    if (
        protocol != "udp"
        and first <= METADATA_PORT <= first + more
        and not (protocol == "http" and values.get("names"))
    ):
        raise ChannelError(name, "port", "TCP port 80 is reserved for metadata, and for http channels with names")
    if values.get("announce") and ((protocol, first) not in ANNOUNCED or values.get("names")):
        raise ChannelError(name, "announce", f"is for dns, UDP port {NTP_PORT}, and TCP port {KMS_PORT} with no names")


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


def _one_of(choices: tuple[str, ...]) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (word := _string(value).lower()) not in choices:
            raise InputError(f"must be {', '.join(choices[:-1])} or {choices[-1]}, not {shown(value)}")
        return word

    return parse


def _each(parse: Callable[[object], object], most: int) -> Callable[[object], tuple[object, ...]]:
    return lambda value: tuple(dict.fromkeys(map(parse, _list(value, most))))


def _name(value: object) -> str:
    written = _string(value).lower().removesuffix(".")
    if len(written) > 253 or written.endswith(".") or not _HOST_NAME.fullmatch(written.removeprefix("*.")):
        raise InputError(f"{shown(value)} is not a DNS name, nor one that begins with '*.'")
    return written


def _alpn(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9./_-]{0,31}", protocol := _string(value)):
        raise InputError(f"{shown(value)} is not a protocol's name, such as h2")
    return protocol


def _allowed(value: object) -> str:
    if not (found := _ALLOWED.fullmatch(_string(value))) or re.search(r"//|/\.+(/|$)", found[2]):
        raise InputError(f"{shown(value)} must be a method and a plain path, as in 'POST /jobs/{{project_id}}/'")
    parts = parse_template("an entry", found[2])
    if any(part.kind == "secret" or (part.kind == "text" and part.value in "{}") for part in parts):
        raise InputError(f"{shown(value)} may hold only the placeholders {', '.join(PLACEHOLDERS)}")
    return f"{found[1].upper()} {found[2]}"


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
        headers[folded] = name, parse_template(name, template)
    return tuple(headers[folded] for folded in sorted(headers))


def parse_template(name: str, value: object) -> tuple[Part, ...]:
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
    "protocol": _one_of(PROTOCOLS),
    "port": _port,
    "last_port": _port,
    "backends": _each(parse_endpoint, MAX_BACKENDS),
    "balance": _one_of(BALANCES),
    "names": _each(_name, MAX_NAMES),
    "allow": _each(_allowed, MAX_ALLOWED),
    "announce": _boolean,
    "direction": _one_of(("out", "in")),
    "callers": _each(lambda value: _server_name(value).removesuffix("."), MAX_NAMES),
    "tls_alpn": _each(_alpn, 8),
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
_OF_INBOUND = "protocol", "port", "description", "networks", "projects", "direction", "callers"
_ONLY_FOR = {
    "proxy_protocol": ("tcp", "udp"),
    "headers": ("http",),
    "signing_key": ("http",),
    "tls": ("http", "tcp"),
    "health_check_path": ("http",),
    "tls_alpn": ("tcp",),
    "names": ("http", "tcp"),
    "last_port": ("tcp", "udp"),
    "allow": ("http",),
}
