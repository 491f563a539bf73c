"""Ask Nova or the responder one question, over the sockets in the state folder."""

import http.client
import time
from collections.abc import Mapping, Sequence
from functools import partial

from doorstep.common.config.settings import Nova
from doorstep.common.contracts import paths
from doorstep.common.contracts.proxy import AWAY, GUEST_HEADER, SIGNATURE_HEADER
from doorstep.common.contracts.report import PlannedPort
from doorstep.common.contracts.table import Counters
from doorstep.common.contracts.troubles import Trouble
from doorstep.common.errors import HostError
from doorstep.common.health import nova
from doorstep.common.system import responder_control
from doorstep.common.system.haproxy_master import Master
from doorstep.common.system.state import StateDirectory

_SECONDS, _RENEWAL_SECONDS = 5.0, 2.0
# cloud-init waits this long, so a slower Nova is of no use to guests.
NOVA_SECONDS = 10.0


def check_nova(directory: StateDirectory, settings: Nova, ports: Sequence[PlannedPort], _: object) -> Trouble | None:
    return nova.judge(partial(ask_nova, directory), settings.secrets, nova.sample(ports))


def ask_nova(directory: StateDirectory, instance_id: str, project_id: str, signed: str | None) -> int | None:
    """Ask by the way that guests' requests take. Return None if Nova is out of reach."""
    headers, started = identity_headers(instance_id, project_id, signed), time.monotonic()
    status = _ask(directory, paths.NOVA_SOCKET, headers, NOVA_SECONDS)
    if status is None and time.monotonic() - started < _SECONDS:
        # A guest's request would be repeated too, at another address if there is one.
        status = _ask(directory, paths.NOVA_SOCKET, headers, NOVA_SECONDS)
    return status


def identity_headers(instance_id: str, project_id: str, signed: str | None) -> dict[str, str]:
    identity = {"X-Instance-ID": instance_id, "X-Tenant-ID": project_id}
    return identity | ({SIGNATURE_HEADER: signed} if signed else {})


def status_of(client: http.client.HTTPConnection, headers: Mapping[str, str]) -> int:
    """HEAD has Nova build the document that every guest needs, and send none of it."""
    client.request("HEAD", "/openstack/latest/meta_data.json", headers={"User-Agent": "doorstep-probe", **headers})
    return client.getresponse().status


def has_lease(master: Master, is_expected: bool) -> bool:
    """A running agent gets a moment to renew, since a worker that has just started has no lease yet."""
    deadline = time.monotonic() + (_RENEWAL_SECONDS if is_expected else 0)
    while not (is_held := master.has_lease()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return is_held


def responder_counters(directory: StateDirectory) -> Counters:
    """Raise HostError unless HAProxy could reach the responder too."""
    counters = responder_control.counters(directory)
    for name in (paths.DOCUMENTS_SOCKET, paths.RETRY_SOCKET):
        try:
            directory.connect(f"{paths.JAIL}/{name}", _SECONDS).close()
        except OSError:
            raise HostError(f"the responder does not listen on {name}; end its process, to have it restarted") from None
    return counters


def ask_responder(directory: StateDirectory, guest_key: str) -> int | None:
    return _ask(directory, paths.DOCUMENTS_SOCKET, {GUEST_HEADER: guest_key}, _SECONDS)


def _ask(directory: StateDirectory, name: str, headers: Mapping[str, str], seconds: float) -> int | None:
    client = http.client.HTTPConnection("doorstep")
    client.auto_open = 0
    try:
        client.sock = directory.connect(f"{paths.JAIL}/{name}", seconds)
        status = status_of(client, headers)
    except (OSError, http.client.HTTPException):
        return None
    finally:
        client.close()
    return None if status in AWAY else status
