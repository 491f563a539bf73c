"""Add Doorstep's record to the report that the OVS agent sends anyway."""

import functools
import json
import logging
import socket
from collections.abc import Callable
from typing import Any

from doorstep.common.contracts.host_record import AGENT_ADDRESS, CONFIGURATION_KEY, POLICIES_KEY

LOG = logging.getLogger(__name__)
# The server refuses a longer report, and would then take the OVS agent for dead.
_MOST_CHARACTERS = 4095


def extend_reports(state_rpc: Any, read_record: Callable[[], str | None]) -> None:
    report = state_rpc.report_state

    @functools.wraps(report)
    def extend_then_report(context: Any, state: dict[str, Any], *rest: Any, **named: Any) -> Any:
        try:
            state = {**state, "configurations": extended(state["configurations"], read_record(), _is_agent_running())}
        except Exception:
            LOG.exception("Reporting without Doorstep's record")
        return report(context, state, *rest, **named)

    state_rpc.report_state = extend_then_report


def extended(configurations: dict[str, Any], record: str | None, is_running: bool) -> dict[str, Any]:
    whole = {"running": is_running, "record": record, POLICIES_KEY: True}
    for entry in (whole, {"running": is_running}) if record else ():
        longer = {**configurations, CONFIGURATION_KEY: entry}
        if len(json.dumps(longer, default=str)) <= _MOST_CHARACTERS:
            return longer
    return configurations


def _is_agent_running() -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(AGENT_ADDRESS)
        except ConnectionRefusedError:
            return False
        except PermissionError:
            # SELinux can refuse only a socket that exists.
            pass
    return True
