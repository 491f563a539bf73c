"""Add Doorstep's record to the report that the OVS agent sends anyway."""

import json
import logging
import socket
from collections.abc import Callable
from typing import Any

from doorstep.common.contracts.host_record import AGENT_ADDRESS, CONFIGURATION_KEY

LOG = logging.getLogger(__name__)
# The server refuses a longer report, and would then take the OVS agent for dead.
_MOST_CHARACTERS = 4095


def with_record(read_record: Callable[[], str | None], configurations: dict[str, Any]) -> dict[str, Any]:
    try:
        return extended(configurations, read_record(), _is_agent_running())
    except Exception:
        LOG.exception("Reporting without Doorstep's record")
        return configurations


def extended(configurations: dict[str, Any], record: str | None, is_running: bool) -> dict[str, Any]:
    whole = {"running": is_running, "record": record}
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
