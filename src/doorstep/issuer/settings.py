"""Turn the issuer's options into plain values."""

from dataclasses import dataclass
from pathlib import Path

from doorstep.common.config.reader import Reader, as_listen, as_origin, as_path
from doorstep.common.errors import InputError
from doorstep.common.model.channel_parser import parse_host


@dataclass(frozen=True, slots=True)
class IssuerSettings:
    url: str
    listen: tuple[str, int]
    certificate: Path
    hosts_ca: Path
    denied_hosts: frozenset[str]
    keys_dir: Path
    rotation_days: int
    placement_file: Path | None
    metrics_listen: tuple[str, int] | None


def host_name(written: str) -> str:
    """Return the one form in which hosts' names are compared."""
    return written.strip().rstrip(".").lower()


def may_be_one_host(name: str, other: str) -> bool:
    """One may be the other with more of its domain, as hv1 and hv1.example.org are."""
    return f"{name}.".startswith(f"{other}.") or f"{other}.".startswith(f"{name}.")


def issuer_settings(read: Reader) -> IssuerSettings:
    return IssuerSettings(
        url=read.required("issuer", "url", _url),
        listen=read.required("issuer", "listen", as_listen),
        certificate=read.required("issuer", "certificate", as_path),
        hosts_ca=read.required("issuer", "hosts_ca", as_path),
        denied_hosts=read.optional("issuer", "denied_hosts", _hosts) or frozenset(),
        keys_dir=read.required("issuer", "keys_dir", as_path),
        rotation_days=read.number("issuer", "rotation_days"),
        placement_file=read.optional("issuer", "placement_file", as_path),
        metrics_listen=read.optional("issuer", "metrics_listen", as_listen),
    )


def _url(value: str) -> str:
    """Verifiers compare `iss` letter by letter, so it stays as written, but for a slash at the end."""
    as_origin(value)
    if value != value.lower():
        raise InputError("must be in lower case, since verifiers compare it letter by letter")
    return value.rstrip("/")


def _hosts(items: list[str]) -> frozenset[str]:
    """A name that could match no certificate would deny nobody, so it is an error."""
    return frozenset(parse_host(host_name(name)) for item in items for name in item.split())
