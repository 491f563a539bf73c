"""Ask Nova or the responder one question, over the sockets in the state folder."""

import http.client
import time
from collections.abc import Sequence

from doorstep.common.config.settings import Nova
from doorstep.common.contracts import paths
from doorstep.common.contracts.proxy import GUEST_HEADER, NOVA
from doorstep.common.contracts.report import PlannedPort
from doorstep.common.contracts.table import Counters
from doorstep.common.contracts.troubles import Trouble
from doorstep.common.errors import HostError
from doorstep.health import backends, nova
from doorstep.health.nova_client import NovaClient, status_of
from doorstep.hypervisor import responder_control
from doorstep.hypervisor.haproxy_master import Master
from doorstep.hypervisor.state import StateDirectory

_SECONDS, _RENEWAL_SECONDS = 5.0, 2.0


def check_nova(
    directory: StateDirectory, settings: Nova, ports: Sequence[PlannedPort], statistics: backends.Statistics
) -> Trouble | None:
    return nova.judge(NovaClient.through_haproxy(directory, statistics).ask, settings.secrets, nova.sample(ports))


def statistics(master: Master) -> backends.Statistics:
    """HAProxy leaves out the last result of a check that is turned off, so that is turned on for a moment."""
    rows = master.statistics()
    resting = {
        row["svname"]: row for row in backends.nova_servers(rows) if not (backends.is_up(row) or row["check_status"])
    }
    if resting:
        master.set_checks(NOVA, resting, True)
        for row in master.statistics(NOVA):
            resting.get(row["svname"], {}).update(last_chk=row["last_chk"] or row["check_desc"])
        master.set_checks(NOVA, resting, False)
    return rows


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
    try:
        return status_of(
            directory.connect(f"{paths.JAIL}/{paths.DOCUMENTS_SOCKET}", _SECONDS), {GUEST_HEADER: guest_key}
        )
    except (OSError, http.client.HTTPException):
        return None
