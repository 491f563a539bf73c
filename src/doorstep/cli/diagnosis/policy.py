"""Say what a port's metadata policy is, who set each part of it, and how its boot window stands."""

import time
from pathlib import Path

from doorstep.cli.diagnosis.steps import SEE_AGENT, BrokenError
from doorstep.common.contracts.guards import PortPolicy, settings_of
from doorstep.common.contracts.identity import MapEntry, Route
from doorstep.common.contracts.pipeline import NOTE_SECONDS, Handshake
from doorstep.common.contracts.report import PlannedPort
from doorstep.common.model.addresses import LINK_LOCAL, slot_of
from doorstep.common.model.policy import written
from doorstep.health import frames


def check(rundir: Path, port: PlannedPort, entry: MapEntry) -> str:
    """A guard that refuses is doing its work, so only a way round the guards is broken."""
    planned = port.metadata_policy
    if settings_of(planned.policy) and entry.route != Route.RESPONDER:
        raise BrokenError("HAProxy does not have the port's metadata policy", SEE_AGENT)
    keys = ", ".join(f"{key}={written(value)} ({origin})" for key, (value, origin) in planned.origins().items())
    findings = [keys, _window(planned, time.time())]
    if Handshake.FORWARDED in frames.recent_fates(rundir, slot_of(port.slots[LINK_LOCAL]) or 0):
        findings.append(f"in the last {NOTE_SECONDS // 60} minutes the guest forwarded requests, as for a container")
    return "; ".join(findings)


def _window(planned: PortPolicy, now: float) -> str:
    end = planned.window_end
    if end is None:
        return "the boot window never closes, since this host does not see the guest plugged"
    if not end:
        return "the boot window is closed, since the VM came by live migration"
    when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(end))
    return f"the boot window {'closes' if now < end else 'closed'} at {when}"
