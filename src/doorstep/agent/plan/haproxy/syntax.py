"""Fill the templates of HAProxy's configuration. All that they embed is checked text, or has passed `literal`."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import jinja2

from doorstep.common.contracts import guards, lease, paths, proxy
from doorstep.common.contracts.grants import NO_CHANNEL
from doorstep.common.contracts.identity import MAP_FIELDS, Route
from doorstep.common.model.addresses import LINK_LOCAL, METADATA_V4
from doorstep.common.model.channels import Endpoint

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


@dataclass(frozen=True, slots=True)
class Environment:
    """These are the facts about the host that no option gives."""

    namespace: str
    ipv6: bool
    uid: int
    gid: int
    max_descriptors: int
    passwords: str = paths.PASSWORDS


class Server(NamedTuple):
    name: str
    address: Endpoint
    # This is the server as the operator wrote it.
    host: Endpoint
    tls: str


def render(template: str, **values: object) -> str:
    contracts = {"guards": guards, "lease": lease, "paths": paths, "proxy": proxy, "Route": Route}
    addresses = {"link_local": LINK_LOCAL, "metadata_address": METADATA_V4, "no_channel": NO_CHANNEL}
    return _TEMPLATES.get_template(template).render(**contracts, **addresses, **values, guest=guest)


def guest(field: str, scope: str = "txn") -> str:
    """Return the sample for a field of the guest's MapEntry."""
    return f"var({scope}.guest),field({MAP_FIELDS.index(field) + 1},|)"


def literal(data: bytes) -> str:
    """Escape text for a log-format argument, so that HAProxy reads no character of it as syntax."""
    return re.sub(rb"[^A-Za-z0-9._/=:,;-]", _escape, data).decode()


def _escape(found: re.Match[bytes]) -> bytes:
    return b"%%" if found[0] == b"%" else b"\\x%02x" % found[0][0]
