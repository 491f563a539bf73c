"""Say what a port's metadata policy is, who set each part of it, and how its boot window stands."""

import time
from pathlib import Path

from doorstep.cli.diagnosis.steps import SEE_AGENT, BrokenError
from doorstep.common.contracts import lease
from doorstep.common.contracts.certificates import written_time
from doorstep.common.contracts.guards import LONG_AGO, PortPolicy, settings_of
from doorstep.common.contracts.identity import MapEntry, Route
from doorstep.common.contracts.pipeline import NOTE_SECONDS, Handshake
from doorstep.common.contracts.report import PlannedPort
from doorstep.common.model.addresses import LINK_LOCAL, slot_of
from doorstep.common.model.policy import KEYS, written
from doorstep.common.model.vm_policy import Choice
from doorstep.health import frames


def check(rundir: Path, port: PlannedPort, entry: MapEntry) -> str:
    """A guard that refuses is doing its work, so only a way round the guards is broken."""
    planned = port.metadata_policy
    if settings_of(planned.policy) and entry.route != Route.RESPONDER:
        raise BrokenError("HAProxy does not have the port's metadata policy", SEE_AGENT)
    findings = [", ".join(_explained(planned, key) for key in KEYS), _window(planned)]
    if Handshake.FORWARDED in frames.recent_fates(rundir, slot_of(port.slots[LINK_LOCAL]) or 0):
        findings.append(f"in the last {NOTE_SECONDS // 60} minutes the guest forwarded requests, as for a container")
    return "; ".join(findings)


def _explained(planned: PortPolicy, key: str) -> str:
    value, setter, why = planned.choices.get(key, Choice(getattr(planned.policy, key), "default"))
    return f"{key}={written(value)} ({setter}{why and ': '}{why})"


def _window(planned: PortPolicy) -> str:
    if planned.window_end is None:
        return "the boot window never closes, since this host does not see the guest plugged"
    if planned.booted_at == LONG_AGO:
        return "the boot window is closed, since the VM was already running when it came"
    left = planned.window_end - lease.now()
    return f"the boot window {'closes' if left > 0 else 'closed'} at {written_time(max(0, time.time() + left))}"
