"""Fetches what the agent knows: from the agent, or else as it last saved it."""

import json
import time
from collections.abc import Callable

from doorstep.common.contracts.table import Json
from doorstep.common.system import state
from doorstep.common.system.state import StateDirectory

SAVED_REPORT = "report.v1.json"
_ANSWER_SECONDS = 5.0


def live(directory: StateDirectory) -> Json | None:
    try:
        with directory.connect(state.AGENT_SOCKET, _ANSWER_SECONDS) as connection, connection.makefile("rb") as answer:
            return dict(json.load(answer))
    except (OSError, ValueError):
        return None


def saved(directory: StateDirectory) -> Json:
    """With no ports if there is none. The troubles of that time are left out."""
    try:
        report = dict(json.loads(directory.read(SAVED_REPORT) or b"{}"))
    except (ValueError, TypeError):
        report = {}
    nothing: Json = {"version": None, "driver": None, "namespace": "", "ports": [], "channels": []}
    return {**nothing, **report, "pid": None, "in_sync": False, "troubles": []}


def wait_for(directory: StateDirectory, condition: Callable[[Json], bool], seconds: float) -> Json | None:
    """The agent's first report that meets the condition, or None if none came in time."""
    deadline = time.monotonic() + seconds
    while True:
        if (report := live(directory)) and condition(report):
            return report
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.05)
