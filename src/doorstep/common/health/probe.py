"""Asks Nova or the responder one question, over the sockets in the state folder."""

import http.client
from collections.abc import Mapping

from doorstep.common.contracts import paths
from doorstep.common.contracts.identity import signature
from doorstep.common.contracts.proxy import AWAY, GUEST_HEADER
from doorstep.common.contracts.table import Counters
from doorstep.common.contracts.troubles import Code, Trouble
from doorstep.common.errors import HostError
from doorstep.common.system import responder_control
from doorstep.common.system.state import StateDirectory

# No instance has this ID. Nova checks the signature first, so it answers 403 or 404.
NOBODY = "00000000-0000-0000-0000-000000000000"
WRONG_SECRET = Trouble(
    Code.WRONG_SECRET,
    "Nova refuses Doorstep's signature; set metadata_proxy_shared_secret to the value in Nova's [neutron] section",
)
_SECONDS = 5.0


def check_secret(directory: StateDirectory, secret: str) -> Trouble | None:
    status = ask_nova(directory, NOBODY, "doorstep-probe", signature(secret, NOBODY))
    if status == 403:
        return WRONG_SECRET
    if status is None:
        return Trouble(Code.NOVA_DOWN, f"Nova did not answer a signed request within {_SECONDS:g} s")
    return Trouble(Code.NOVA_FAILING, f"Nova answers a signed request with status {status}") if status >= 500 else None


def ask_nova(directory: StateDirectory, instance_id: str, project_id: str, signed: str) -> int | None:
    """The status of a listing, which holds none of the instance's data. None if Nova is out of reach."""
    identity = {"X-Instance-ID": instance_id, "X-Tenant-ID": project_id, "X-Instance-ID-Signature": signed}
    return _ask(directory, paths.NOVA_SOCKET, identity)


def responder_counters(directory: StateDirectory) -> Counters:
    """Raises HostError unless HAProxy could reach the responder too."""
    counters = responder_control.counters(directory)
    for name in (paths.DOCUMENTS_SOCKET, paths.RETRY_SOCKET):
        try:
            directory.connect(f"{paths.JAIL}/{name}", _SECONDS).close()
        except OSError:
            raise HostError(f"the responder does not listen on {name}; end its process, to have it restarted") from None
    return counters


def ask_responder(directory: StateDirectory, guest_key: str) -> int | None:
    return _ask(directory, paths.DOCUMENTS_SOCKET, {GUEST_HEADER: guest_key})


def _ask(directory: StateDirectory, name: str, headers: Mapping[str, str]) -> int | None:
    client = http.client.HTTPConnection("doorstep")
    client.auto_open = 0
    try:
        client.sock = directory.connect(f"{paths.JAIL}/{name}", _SECONDS)
        client.request("GET", "/openstack", headers={"User-Agent": "doorstep-probe", **headers})
        status = client.getresponse().status
    except (OSError, http.client.HTTPException):
        return None
    finally:
        client.close()
    return None if status in AWAY else status
