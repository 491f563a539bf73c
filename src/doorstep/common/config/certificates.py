"""Examine the dates, names and usage of certificates. Only a handshake makes the standard library show those."""

import contextlib
import functools
import ssl
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from doorstep.common.config import credentials
from doorstep.common.config.settings import Settings
from doorstep.common.contracts.certificates import Certificate
from doorstep.common.errors import InputError
from doorstep.common.model.channels import Channel

# This is OpenSSL's X509_V_FLAG_NO_CHECK_TIME. The dates are judged afresh whenever they matter.
_ANY_TIME = 0x200000


def of_host(settings: Settings, channels: Iterable[Channel]) -> tuple[Certificate, ...]:
    """A file that cannot be read at all is left out, since `credentials` names it."""
    nova, issuer, southbound = settings.nova, settings.issuer, settings.southbound
    own = [(southbound.certificate, southbound.private_key), (nova.client_cert if nova.tls else None, nova.client_key)]
    authorities = [southbound.ca_file, nova.ca_file if nova.tls and not nova.insecure else None]
    authorities += [issuer.ca_file if issuer else None, settings.inbound.callers_ca if settings.inbound else None]
    for each in channels:
        own.append((settings.secrets_dir / each.tls_client_cert if each.tls_client_cert else None, None))
        authorities.append(settings.secrets_dir / each.tls_ca if each.tls_ca else None)
    found: dict[Path, Certificate] = {}
    for path, key in dict.fromkeys(own):
        with contextlib.suppress(InputError):
            found |= {path: of_client(path, key)} if path else {}
    for path in filter(None, dict.fromkeys(authorities)):
        with contextlib.suppress(InputError):
            found.update((path, each) for each in of_authority(path))
    with contextlib.suppress(InputError):
        found |= {issuer.host_certificate: of_client(issuer.host_certificate, needs_name=True)} if issuer else {}
    with contextlib.suppress(InputError):
        if settings.inbound and (
            (listening := of_server(settings.inbound.certificate)).fault or settings.inbound.certificate not in found
        ):
            found[settings.inbound.certificate] = listening
    return tuple(found.values())


def of_client(path: Path, key: Path | None = None, needs_name: bool = False) -> Certificate:
    return _of_peer(credentials.certificate_and_key(*filter(None, (path, key))), path, "client", needs_name)


def of_server(path: Path) -> Certificate:
    return _of_peer(credentials.certificate_and_key(path), path, "server", needs_name=True)


def is_for(path: Path, server_name: str) -> bool:
    try:
        return bool(_handshake(credentials.certificate_and_key(path), "server", server_name))
    except ssl.SSLError:
        return False


def of_authority(path: Path) -> Iterator[Certificate]:
    """A file of CAs works for as long as any of them does."""
    if listed := _authorities_in(credentials.authority(path)):
        starts, ends = zip(*map(_dates, listed), strict=True)
        yield Certificate(str(path), min(starts), max(ends))


def _of_peer(pem: bytes, path: Path, role: str, needs_name: bool) -> Certificate:
    try:
        seen = _handshake(pem, role)
    except ssl.SSLError as error:
        return Certificate(str(path), fault=f"it cannot be a {role}'s certificate ({_reason(error)})")
    is_nameless = needs_name and all(kind != "DNS" for kind, _ in seen.get("subjectAltName", ()))
    starts, ends = zip(*map(_dates, (seen, *_authorities_in(pem))), strict=True)
    return Certificate(str(path), max(starts), min(ends), "it has no DNS name in subjectAltName" * is_nameless)


def _dates(decoded: Any) -> tuple[int, int]:
    return int(ssl.cert_time_to_seconds(decoded["notBefore"])), int(ssl.cert_time_to_seconds(decoded["notAfter"]))


def _authorities_in(pem: bytes) -> list[Any]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=pem.decode())
    return context.get_ca_certs()


def _reason(error: ssl.SSLError) -> str:
    return str(getattr(error, "verify_message", None) or error.reason)


@functools.lru_cache(64)
def _handshake(pem: bytes, role: str, server_name: str | None = None) -> Any:
    """Show the certificate, as a "client" or a "server", to a peer that trusts it. Return what the peer saw."""
    client, server = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client.check_hostname, client.verify_mode = False, ssl.CERT_NONE
    for context in (client, server):
        credentials.load_certificate(context, pem)
    judge = client if role == "server" else server
    judge.load_verify_locations(cadata=pem.decode())
    judge.verify_mode, judge.verify_flags = (
        ssl.CERT_REQUIRED,
        ssl.VerifyFlags(ssl.VERIFY_X509_PARTIAL_CHAIN | _ANY_TIME),
    )
    client.check_hostname = bool(server_name)
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(back, there, server_hostname=server_name), server.wrap_bio(there, back, server_side=True)
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[0 if role == "server" else 1].getpeercert()


def faults(certificates: Iterable[Certificate]) -> list[str]:
    return [fault for each in certificates if (fault := each.fault_at(time.time()))]
