"""Learn which keys are published at the issuer's URL, where other issuers may answer too."""

import contextlib
import http.client
import json
import socket
import ssl

from doorstep.common.config.reader import as_origin

KEYS_PATH = "/.well-known/jwks.json"
_SECONDS, _MAX_BYTES = 3, 2**20


def published(url: str) -> dict[str, set[str]]:
    """Return the IDs of the keys at each of the URL's addresses that answers."""
    origin, found = as_origin(url), {}
    # Only verifiers know the CA of the URL. The answer is never trusted, but only compared.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    try:
        addresses = {str(each[4][0]) for each in socket.getaddrinfo(origin.host, None, type=socket.SOCK_STREAM)}
    except OSError:
        return {}
    for address in sorted(addresses):
        connection = http.client.HTTPConnection(origin.host, origin.port)
        faults = OSError, http.client.HTTPException, ValueError, LookupError, TypeError
        with contextlib.suppress(*faults), contextlib.closing(connection):
            plain = socket.create_connection((address, origin.port), _SECONDS)
            connection.sock = tls.wrap_socket(plain, server_hostname=origin.host)
            connection.request("GET", KEYS_PATH)
            found[address] = {key["kid"] for key in json.loads(connection.getresponse().read(_MAX_BYTES))["keys"]}
    return found


def disagreement(url: str, key_id: str | None) -> str:
    """Say which address lacks the key that signs here. With no key, any issuer that answers is one."""
    for address, theirs in published(url).items():
        if key_id not in theirs:
            what = (
                f"does not publish the key {key_id}, which signs here" if key_id else "has keys, and keys_dir has none"
            )
            return f"the issuer at {address} {what}; give every issuer the same keys"
    return ""
