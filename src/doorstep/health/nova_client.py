"""Ask Nova for a document's status, by each of its addresses in turn."""

import contextlib
import http.client
import socket
import ssl
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from doorstep.common.config import credentials
from doorstep.common.config.settings import Nova
from doorstep.common.contracts import paths
from doorstep.common.contracts.identity import nova_headers
from doorstep.common.contracts.proxy import ADDRESS_HEADER, AWAY, SIGNATURE_HEADER
from doorstep.common.model.channels import Endpoint
from doorstep.health import backends
from doorstep.hypervisor.state import StateDirectory

# cloud-init waits this long, so a slower Nova is of no use to guests.
_SECONDS = 10.0
# A whole fleet may be asking a Nova that is away.
_MOST_WAYS = 2


class Way(NamedTuple):
    name: str
    connect: Callable[[], socket.socket]
    headers: Mapping[str, str]


class NovaClient:
    def __init__(self, ways: Sequence[Way]) -> None:
        # This says why each address that has failed did so. None is tried twice.
        self.failures: dict[str, str] = {}
        self._ways = ways

    @classmethod
    def through_haproxy(cls, directory: StateDirectory, statistics: backends.Statistics) -> "NovaClient":
        """This takes the way of guests' requests."""
        connect = partial(directory.connect, f"{paths.JAIL}/{paths.PROBE_SOCKET}", _SECONDS)
        rows = sorted(backends.nova_servers(statistics), key=lambda row: (not backends.is_up(row), int(row["scur"])))
        return cls([Way(row["addr"], connect, {ADDRESS_HEADER: row["svname"]}) for row in rows[:_MOST_WAYS]])

    @classmethod
    def direct(cls, nova: Nova) -> "NovaClient":
        """This needs no HAProxy of Doorstep's."""
        return cls([Way(str(each), partial(_dial, nova, each), {"Host": str(each)}) for each in nova.endpoints])

    def ask(self, instance_id: str, project_id: str, signed: str | None) -> int | None:
        """Return None if Nova is out of reach."""
        headers = nova_headers(instance_id, project_id) | ({SIGNATURE_HEADER: signed} if signed else {})
        for way in (each for each in self._ways if each.name not in self.failures):
            try:
                if (status := status_of(way.connect(), {**way.headers, **headers})) not in AWAY:
                    return status
                self.failures[way.name] = f"status {status}"
            except (OSError, UnicodeError) as error:
                self.failures[way.name] = str(error)
            except http.client.HTTPException:
                self.failures[way.name] = "its answer is not HTTP"
        return None


def status_of(connection: socket.socket, headers: Mapping[str, str]) -> int:
    """HEAD has Nova build the document that every guest needs, and send none of it."""
    with contextlib.closing(http.client.HTTPConnection("doorstep")) as client:
        client.sock = connection
        client.request("HEAD", "/openstack/latest/meta_data.json", headers={"User-Agent": "doorstep-probe", **headers})
        return client.getresponse().status


def _dial(nova: Nova, endpoint: Endpoint) -> socket.socket:
    connection = socket.create_connection((endpoint.host, endpoint.port), _SECONDS)
    if not nova.tls:
        return connection
    trusted = credentials.for_nova(nova)
    context = credentials.client_context(trusted.ca, trusted.client)
    if nova.insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context.wrap_socket(connection, server_hostname=(nova.server_name or endpoint.host).rstrip("."))
