"""Read and check the secrets and certificates that the options and the channels name.

HAProxy refuses a whole configuration for one bad certificate, so none reaches it unchecked.
"""

import functools
import os
import re
import ssl
from pathlib import Path

from doorstep.common import syscalls
from doorstep.common.config import files
from doorstep.common.config.settings import Inbound, Issuer, Nova
from doorstep.common.errors import InputError
from doorstep.common.model import text
from doorstep.common.model.channels import Channel, Credentials

MAX_SECRET_BYTES = 4096
MAX_PEM_BYTES = 2**20
# These are the bundles of Debian and Ubuntu, of Red Hat's family, and of SUSE.
_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")


def system_bundle() -> Path:
    """HAProxy's own @system-ca reads only the first certificate of each file, so Doorstep names the bundle."""
    return Path(ssl.get_default_verify_paths().cafile or next(filter(os.path.exists, _BUNDLES), _BUNDLES[0]))


def nova_paths(nova: Nova) -> list[Path]:
    return [path for path in (nova.ca_file or system_bundle(), nova.client_cert, nova.client_key) if path and nova.tls]


def issuer_paths(issuer: Issuer | None) -> list[Path]:
    return [issuer.ca_file or system_bundle(), issuer.host_certificate] if issuer else []


def inbound_paths(inbound: Inbound | None) -> list[Path]:
    return [inbound.callers_ca, inbound.certificate] if inbound else []


def for_inbound(inbound: Inbound) -> Credentials:
    return Credentials(ca=authority(inbound.callers_ca), client=certificate_and_key(inbound.certificate))


def channel_paths(channel: Channel, secrets_dir: Path) -> list[Path]:
    names = [*sorted(channel.secret_names), channel.tls_client_cert]
    return [*(secrets_dir / name for name in names if name), *([_ca_of(channel, secrets_dir)] if channel.tls else [])]


def for_nova(nova: Nova) -> Credentials:
    if not nova.tls:
        return Credentials()
    client = [path for path in (nova.client_cert, nova.client_key) if path]
    return Credentials(
        ca=None if nova.insecure else authority(nova.ca_file or system_bundle()),
        client=certificate_and_key(*client) if nova.client_cert else None,
    )


def for_issuer(issuer: Issuer) -> Credentials:
    ca_file, certificate = issuer_paths(issuer)
    return Credentials(ca=authority(ca_file), client=certificate_and_key(certificate))


def for_channel(channel: Channel, secrets_dir: Path) -> Credentials:
    return Credentials(
        secrets={name: _secret(secrets_dir / name) for name in channel.secret_names},
        ca=authority(_ca_of(channel, secrets_dir)) if channel.tls else None,
        client=certificate_and_key(secrets_dir / channel.tls_client_cert) if channel.tls_client_cert else None,
    )


def _ca_of(channel: Channel, secrets_dir: Path) -> Path:
    return secrets_dir / channel.tls_ca if channel.tls_ca else system_bundle()


def _text(path: Path, limit: int) -> str:
    data = files.read(path, limit)
    try:
        if len(data) > limit:
            raise InputError(f"the file is larger than {limit} bytes")
        return text.decode(data).strip()
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _secret(path: Path) -> bytes:
    secret = _text(path, MAX_SECRET_BYTES)
    if not re.fullmatch(r"[ -~]+", secret):
        raise InputError(f"{path}: a secret must be one line of printable ASCII")
    return secret.encode()


def _pem(*paths: Path) -> bytes:
    blocks = r"-----BEGIN [A-Z0-9 ]+-----[ -,.-~\n]*(?:-(?!----)[ -,.-~\n]*)*-----END [A-Z0-9 ]+-----"
    return "".join(f"{block}\n" for path in paths for block in re.findall(blocks, _text(path, MAX_PEM_BYTES))).encode()


def authority(path: Path) -> bytes:
    pem = _pem(path)
    try:
        client_context(pem, None)
    except (ssl.SSLError, ValueError):
        raise InputError(f"{path}: holds no CA certificate in PEM") from None
    return pem


def certificate_and_key(*paths: Path) -> bytes:
    pem = _pem(*dict.fromkeys(paths))
    try:
        client_context(None, pem)
    except ssl.SSLError:
        where = " and ".join(map(str, paths))
        raise InputError(f"{where}: must hold a certificate and its unencrypted key, in PEM") from None
    return pem


# Loading the system's bundle takes tens of milliseconds, and every TLS channel may use it.
@functools.lru_cache(2)
def client_context(ca: bytes | None, client: bytes | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca is not None:
        context.load_verify_locations(cadata=ca.decode())
    if client is not None:
        load_certificate(context, client)
    return context


def load_certificate(context: ssl.SSLContext, pem: bytes) -> None:
    with open(syscalls.memfd_create("certificate"), "wb", buffering=0) as file:
        file.write(pem)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
