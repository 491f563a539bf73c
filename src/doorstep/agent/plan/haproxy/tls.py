"""Write the TLS options of a `server` line."""

import hashlib

from doorstep.agent.snapshot import Pin, Services
from doorstep.common.contracts import paths
from doorstep.common.model.channels import Credentials, Endpoint

# From version 3.3, HAProxy would send the Host header as SNI and verify that. An unset variable sends none.
_NO_SNI = "sni var(txn.no_sni)"
# No certificate has this name, so a Nova that the agent has not verified gets no request.
_UNVERIFIED = Pin(name="unverified.invalid")


def certificate_file(pem: bytes) -> str:
    """A file is named for its content, so that a rotation changes the configuration and reloads it."""
    return f"{paths.CERTIFICATES}/{hashlib.sha256(pem).hexdigest()[:24]}.pem"


def certificate_files(services: Services) -> dict[str, bytes]:
    credentials = [services.nova_credentials, services.issuer_credentials]
    credentials += [listener.credentials for listener in services.listeners]
    pems = {pem for each in credentials for pem in (each.ca, each.client) if pem}
    pems.update(pin.ca.encode() for pin in services.nova_pins.values() if pin.ca)
    return {certificate_file(pem): pem for pem in pems}


def for_name(credentials: Credentials, name: str) -> str:
    name = name.rstrip(".")
    return f"{_common(credentials.ca, credentials)} sni str({name}) check-sni {name} verifyhost {name}"


def for_nova(services: Services, written: Endpoint) -> str:
    nova, credentials = services.settings.nova, services.nova_credentials
    if nova.server_name or written.is_name:
        return for_name(credentials, nova.server_name or written.host)
    pin = Pin() if nova.insecure else services.nova_pins.get(str(written), _UNVERIFIED)
    options = _common(pin.ca.encode() or credentials.ca, credentials)
    return f"{options} {_NO_SNI}" + (f" verifyhost {pin.name}" if pin.name else "")


def _common(ca: bytes | None, credentials: Credentials) -> str:
    """Only nova_metadata_insecure leaves a server with no CA."""
    verify = f"verify required ca-file {certificate_file(ca)}" if ca else "verify none"
    return f"ssl {verify}" + (f" crt {certificate_file(credentials.client)}" if credentials.client else "")
