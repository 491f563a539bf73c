"""Asks Nova or the responder one question, over the sockets in the state folder."""

import http.client
from collections.abc import Mapping

from doorstep.agent.host import responder
from doorstep.agent.plan.identity import signature
from doorstep.common.contracts.table import AWAY, GUEST_HEADER, Json
from doorstep.common.contracts.troubles import Trouble
from doorstep.common.errors import HostError
from doorstep.common.system import state
from doorstep.common.system.state import StateDirectory

# No instance has this ID. Nova checks the signature first, so it answers 403 or 404.
NOBODY = "00000000-0000-0000-0000-000000000000"
WRONG_SECRET = Trouble(
    "wrong_secret",
    "Nova refuses Doorstep's signature; set metadata_proxy_shared_secret to the value in Nova's [neutron] section",
)
_SECONDS = 5.0


def check_secret(directory: StateDirectory, secret: str) -> Trouble | None:
    status = ask_nova(directory, NOBODY, "doorstep-probe", signature(secret, NOBODY))
    if status == 403:
        return WRONG_SECRET
    if status is None:
        return Trouble("nova_down", f"Nova did not answer a signed request within {_SECONDS:g} s")
    return Trouble("nova_failing", f"Nova answers a signed request with status {status}") if status >= 500 else None


def ask_nova(directory: StateDirectory, instance_id: str, project_id: str, signed: str) -> int | None:
    """The status of a listing, which holds none of the instance's data. None if Nova is out of reach."""
    identity = {"X-Instance-ID": instance_id, "X-Tenant-ID": project_id, "X-Instance-ID-Signature": signed}
    return _ask(directory, state.NOVA_SOCKET, identity)


def responder_counters(directory: StateDirectory) -> Json:
    """Raises HostError unless HAProxy could reach the responder too."""
    counters = responder.counters(directory)
    for name in (state.DOCUMENTS_SOCKET, state.HOLD_SOCKET):
        try:
            directory.connect(f"{state.JAIL}/{name}", _SECONDS).close()
        except OSError:
            raise HostError(f"the responder does not listen on {name}; end its process, to have it restarted") from None
    return counters


def ask_responder(directory: StateDirectory, guest_key: str) -> int | None:
    return _ask(directory, state.DOCUMENTS_SOCKET, {GUEST_HEADER: guest_key})


def _ask(directory: StateDirectory, name: str, headers: Mapping[str, str]) -> int | None:
    client = http.client.HTTPConnection("doorstep")
    client.auto_open = 0
    try:
        client.sock = directory.connect(f"{state.JAIL}/{name}", _SECONDS)
        client.request("GET", "/openstack", headers={"User-Agent": "doorstep-probe", **headers})
        status = client.getresponse().status
    except (OSError, http.client.HTTPException):
        return None
    finally:
        client.close()
    return None if status in AWAY else status
