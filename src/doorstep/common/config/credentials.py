"""Reads and checks the secrets and certificates that Nova's options and the channels name.

HAProxy refuses a whole configuration for one bad certificate, so none reaches it unchecked.
"""

import os
import re
import ssl
from pathlib import Path

from doorstep.common.config import files
from doorstep.common.config.settings import Nova
from doorstep.common.errors import InputError
from doorstep.common.model import text
from doorstep.common.model.channels import Channel, Credentials

MAX_SECRET_BYTES = 4096
MAX_PEM_BYTES = 2**20


def nova_paths(nova: Nova) -> list[Path]:
    return [path for path in (nova.ca_file, nova.client_cert, nova.client_key) if path and nova.tls]


def channel_paths(channel: Channel, secrets_dir: Path) -> list[Path]:
    names = [*sorted(channel.secret_names), channel.tls_ca, channel.tls_client_cert]
    return [secrets_dir / name for name in names if name]


def for_nova(nova: Nova) -> Credentials:
    if not nova.tls:
        return Credentials()
    client = [path for path in (nova.client_cert, nova.client_key) if path]
    return Credentials(
        ca=authority(nova.ca_file) if nova.ca_file and not nova.insecure else None,
        client=certificate_and_key(*client) if nova.client_cert else None,
    )


def for_channel(channel: Channel, secrets_dir: Path) -> Credentials:
    return Credentials(
        secrets={name: _secret(secrets_dir / name) for name in channel.secret_names},
        ca=authority(secrets_dir / channel.tls_ca) if channel.tls_ca else None,
        client=certificate_and_key(secrets_dir / channel.tls_client_cert) if channel.tls_client_cert else None,
    )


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


def _pem(*paths: Path) -> str:
    blocks = r"-----BEGIN [A-Z0-9 ]+-----[ -~\n]+?-----END [A-Z0-9 ]+-----"
    return "".join(f"{block}\n" for path in paths for block in re.findall(blocks, _text(path, MAX_PEM_BYTES)))


def authority(path: Path) -> bytes:
    pem = _pem(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError):
        raise InputError(f"{path}: holds no CA certificate in PEM") from None
    return pem.encode()


def certificate_and_key(*paths: Path) -> bytes:
    pem = _pem(*dict.fromkeys(paths)).encode()
    with open(os.memfd_create("certificate"), "wb", buffering=0) as file:
        file.write(pem)
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        except ssl.SSLError:
            where = " and ".join(map(str, paths))
            raise InputError(f"{where}: must hold a certificate and its unencrypted key, in PEM") from None
    return pem
