"""Find out why TLS to the Southbound database fails, which the `ovs` library does not tell."""

import socket
import ssl

from doorstep.common.config.settings import Southbound

_SECONDS = 2.0


def failure(settings: Southbound, remotes: str) -> str | None:
    """Return what TLS has against the first server, or None if the fault lies elsewhere."""
    kind, _, address = remotes.partition(",")[0].partition(":")
    host, _, port = address.rpartition(":")
    if kind != "ssl" or not (settings.certificate and settings.ca_file and port.isdecimal()):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # OVSDB's clients trust any certificate from their CA.
    context.check_hostname = False
    try:
        context.load_verify_locations(settings.ca_file)
        context.load_cert_chain(settings.certificate, settings.private_key, password="")
    except OSError as error:
        return f"the TLS files of [ovn] cannot be used: {error.strerror}"
    try:
        plain = socket.create_connection((host.strip("[]"), int(port)), _SECONDS)
    except (OSError, OverflowError, UnicodeError):
        return None
    try:
        with plain, context.wrap_socket(plain) as connection:
            # In TLS 1.3 a server refuses a client's certificate only after the handshake.
            connection.sendall(b'{"method":"echo","params":[],"id":0}')
            if connection.recv(1):
                return None
    except ssl.SSLCertVerificationError as error:
        return f"its certificate does not pass ovn_sb_ca_cert: {error.verify_message}"
    except TimeoutError:
        return None
    except OSError as error:
        return f"it ends the TLS connection, and may refuse ovn_sb_certificate: {error.strerror}"
    return "it ends the TLS connection, and may refuse ovn_sb_certificate"
