"""Ask the issuer whether it would sign for a port. Nothing is signed."""

import contextlib
import http.client
import ssl
from typing import NamedTuple

from doorstep.common.config import credentials
from doorstep.common.config.settings import Issuer
from doorstep.common.contracts import issuance
from doorstep.common.contracts.identity import Identity
from doorstep.common.errors import InputError


class Objection(NamedTuple):
    reason: str
    # No guest of this host gets a token, and waiting will not help.
    is_for_host: bool


def objection(issuer: Issuer, guest: Identity | None) -> Objection | None:
    """With no guest, only the certificates are tried."""
    try:
        own = credentials.for_issuer(issuer)
        tls, (host, port) = credentials.client_context(own.ca, own.client), (issuer.endpoint.host, issuer.endpoint.port)
        seconds = issuance.LOOKUP_SECONDS + 2 if guest else 2
        with contextlib.closing(http.client.HTTPSConnection(host, port, timeout=seconds, context=tls)) as connection:
            connection.connect()
            return _ask(connection, guest)
    except InputError as error:
        return Objection(str(error), True)
    except ssl.SSLCertVerificationError as error:
        return Objection(f"the issuer's certificate is refused: {error.verify_message}", True)
    except (OSError, http.client.HTTPException) as error:
        return Objection(f"the issuer at {issuer.endpoint} does not answer: {error}", False)


def _ask(connection: http.client.HTTPSConnection, guest: Identity | None) -> Objection | None:
    try:
        connection.request("GET", issuance.CHECK_PATH, headers=issuance.claim_headers(guest) if guest else {})
        answer = connection.getresponse()
    except (ssl.SSLError, ConnectionError):
        # In TLS 1.3 a client hears only now that its certificate was refused, and often with no reason.
        return Objection("the issuer refuses host_certificate; is that signed by the issuer's hosts_ca?", True)
    reason = repr(answer.read(300).decode(errors="replace").strip())
    # An issuer of an earlier release does not know the path.
    if answer.status in (200, 404):
        return None
    return Objection(f"the issuer says {reason}", answer.getheader(issuance.FAULT_HEADER) == "host")
