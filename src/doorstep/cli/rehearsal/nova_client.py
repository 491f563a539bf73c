"""Ask Nova directly, since no HAProxy of Doorstep's need be running."""

import contextlib
import http.client
import socket
import ssl

from doorstep.common.config import credentials
from doorstep.common.config.settings import Nova
from doorstep.common.contracts.proxy import AWAY
from doorstep.common.health import probe
from doorstep.common.model.channels import Endpoint


class NovaClient:
    def __init__(self, settings: Nova) -> None:
        # This says why each address that has failed did so. None is tried twice.
        self.failures: dict[Endpoint, str] = {}
        self._settings = settings
        self._tls = _tls_context(settings) if settings.tls else None

    def ask(self, instance_id: str, project_id: str, signed: str | None) -> int | None:
        headers = probe.identity_headers(instance_id, project_id, signed)
        for endpoint in self._settings.endpoints:
            if endpoint in self.failures:
                continue
            try:
                status = self._ask(endpoint, headers)
            except (OSError, UnicodeError) as error:
                self.failures[endpoint] = str(error)
            except http.client.HTTPException:
                self.failures[endpoint] = "its answer is not HTTP"
            else:
                if status not in AWAY:
                    return status
                self.failures[endpoint] = f"status {status}"
        return None

    def _ask(self, endpoint: Endpoint, headers: dict[str, str]) -> int:
        with contextlib.closing(http.client.HTTPConnection(endpoint.host, endpoint.port)) as client:
            client.sock = socket.create_connection((endpoint.host, endpoint.port), probe.NOVA_SECONDS)
            if self._tls:
                name = (self._settings.server_name or endpoint.host).rstrip(".")
                client.sock = self._tls.wrap_socket(client.sock, server_hostname=name)
            return probe.status_of(client, {"Host": str(endpoint), **headers})


def _tls_context(settings: Nova) -> ssl.SSLContext:
    authority = credentials.for_nova(settings).ca
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if settings.insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif authority:
        context.load_verify_locations(cadata=authority.decode())
    else:
        context.load_default_certs()
    if settings.client_cert:
        context.load_cert_chain(settings.client_cert, settings.client_key)
    return context
