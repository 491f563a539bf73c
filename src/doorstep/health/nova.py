"""Judge Nova by its answers for this host's own instances. No I/O: the caller says how to ask."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from doorstep.common.contracts.identity import signature
from doorstep.common.contracts.proxy import SIGNATURE_ORDER
from doorstep.common.contracts.report import PlannedPort
from doorstep.common.contracts.troubles import Code, Trouble

# No instance has this ID. Nova checks the signature first, so it answers 403 or 404.
NOBODY = "00000000-0000-0000-0000-000000000000"
WRONG_SECRET = Trouble(
    Code.WRONG_SECRET,
    "Nova refuses Doorstep's signature; set metadata_proxy_shared_secret to the value in Nova's [neutron] section",
)
IGNORES_IDENTITY = Trouble(
    Code.NOVA_REFUSING,
    "Nova's address answers 404, signed or not; check the address, and [neutron] service_metadata_proxy in Nova",
)
_MOST_ASKED, _MOST_SIGNED = 5, 6
# This takes an instance ID, a project ID and a signature, and returns the status, or None for no answer.
Ask = Callable[[str, str, str | None], int | None]


class Instance(NamedTuple):
    id: str
    project_id: str
    # The hypervisor runs it, so Nova should know it.
    vouched: bool = False


_NO_INSTANCE = Instance(NOBODY, "doorstep-probe")


def sample(ports: Iterable[PlannedPort]) -> list[Instance]:
    """Pick a few instances at random, so that no broken one speaks for the host every time."""
    instances = list({Instance(port.instance_id, port.project_id, port.vouched) for port in ports if port.instance_id})
    random.shuffle(instances)
    return sorted(instances, key=lambda each: not each.vouched)[:_MOST_ASKED]


def judge(ask: Ask, secrets: Sequence[str], instances: Sequence[Instance]) -> Trouble | None:
    """One answered instance is enough, so a healthy Nova is usually asked once."""
    statuses = []
    for instance in instances or [_NO_INSTANCE]:
        status = signed_status(ask, secrets, instance)
        if status not in (404, 500):
            return trouble_of(status)
        statuses.append(status)
    if 500 in statuses:
        return trouble_of(500)
    if not checks_identity(ask):
        return IGNORES_IDENTITY
    # One may just have been deleted.
    if (count := len({each.id for each in instances if each.vouched})) > 1:
        message = f"Nova knows none of the {count} local instances that it was asked for; is it this host's cell?"
        return Trouble(Code.NOVA_REFUSING, message)
    return None


def signed_status(ask: Ask, secrets: Sequence[str], instance: Instance) -> int | None:
    """Return what the instance's guest would get."""
    order = SIGNATURE_ORDER[:_MOST_SIGNED] if len(secrets) > 1 else (0,)
    statuses = (ask(instance.id, instance.project_id, signature(secrets[each], instance.id)) for each in order)
    return next((status for status in statuses if status != 403), 403)


def checks_identity(ask: Ask) -> bool:
    """Nova answers 400 for a missing signature, and logs no alarm as it would for a wrong one."""
    return ask(_NO_INSTANCE.id, _NO_INSTANCE.project_id, None) != 404


def trouble_of(status: int | None) -> Trouble | None:
    """Explain any answer to a signed request but 404, which alone proves nothing."""
    if status is None:
        return Trouble(Code.NOVA_DOWN, "Nova does not answer a signed request")
    if status == 403:
        return WRONG_SECRET
    if status >= 500:
        return Trouble(Code.NOVA_FAILING, f"Nova answers a signed request with status {status}")
    if status != 200:
        message = f"Nova's address answers a signed request with status {status}; check its host, port and protocol"
        return Trouble(Code.NOVA_REFUSING, message)
    return None
