"""The metadata service and the channels share these pieces of configuration."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from doorstep.common.contracts import paths
from doorstep.common.contracts.identity import Field
from doorstep.common.model.addresses import LINK_LOCAL

LOOK_UP_GUEST = f"src,map_ip({paths.GUESTS_MAP})"
# A section with this line takes a close from the client for a half-close, and still answers.
PATIENT = "no option abortonclose"
TEXT = "content-type text/plain"


@dataclass(frozen=True, slots=True)
class Environment:
    """These are the facts about the host that no option gives."""

    namespace: str
    ipv6: bool
    uid: int
    gid: int
    max_descriptors: int
    passwords: str = paths.PASSWORDS


def section(header: str, lines: Iterable[str]) -> str:
    return "\n    ".join([header, *lines]) + "\n"


def literal(data: bytes) -> str:
    """Escape text for a log-format argument, so that HAProxy reads no character of it as syntax."""
    return re.sub(rb"[^A-Za-z0-9._/=:,;-]", _escape, data).decode()


def _escape(found: re.Match[bytes]) -> bytes:
    return b"%%" if found[0] == b"%" else b"\\x%02x" % found[0][0]


def field(which: Field, scope: str) -> str:
    return f"var({scope}.guest),field({which.value},|)"


def count(name: str) -> str:
    return f"set-var(proc.{name}) var(proc.{name}),add(1)"


def binds(port: int, environment: Environment) -> list[str]:
    """The namespace has the metadata addresses and no others."""
    addresses = [f"0.0.0.0:{port}", f"[::]:{port} v6only"][: 2 if environment.ipv6 else 1]
    return [f"bind {address} namespace {environment.namespace}" for address in addresses]


def jail_bind(name: str, environment: Environment) -> str:
    return f"bind unix@{paths.JAIL}/{name} mode 600 uid {environment.uid}"


def find_guest() -> list[str]:
    """Set sess.guest and sess.address. A slot's owner never changes while it has a connection."""
    undo_slot = r"'src,regsub(^fe80:1:1:\w+,fe80:0:0:0),ipmask(32,128)'"
    return [
        f"tcp-request session set-var(sess.guest) {LOOK_UP_GUEST}",
        f"tcp-request session set-var(sess.address) {field(Field.ADDRESS, 'sess')}",
        f"tcp-request session set-var(sess.address) {undo_slot} if {{ var(sess.address) -m str {LINK_LOCAL} }}",
    ]


def access_log(service: str, http: bool, *more: str) -> list[str]:
    who = " ".join(
        f"{name}=%[{field(which, 'sess')}]"
        for name, which in (
            ("instance", Field.INSTANCE_ID),
            ("project", Field.PROJECT_ID),
            ("port", Field.PORT_ID),
        )
    )
    # The query is left out: a guest may put a token there.
    what = "method=%HM path=%{+Q+E}HPO status=%ST ms=%Ta" if http else "ms=%Tt"
    ending = " ".join(["bytes=%B end=%ts", *more])
    return [
        f"log unix@/{paths.LOG_SOCKET} len 2048 format raw local0 info info",
        f"log-format 'service={service} {who} address=%[var(sess.address)] {what} {ending}'",
    ]
