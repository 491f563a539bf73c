"""Fetch the agent's report: from the agent, or else as the agent last saved it."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from doorstep.common.contracts import paths
from doorstep.common.contracts.report import Report
from doorstep.hypervisor.state import StateDirectory

_ANSWER_SECONDS = 5.0


def live(directory: StateDirectory) -> Report | None:
    try:
        with directory.connect(paths.AGENT_SOCKET, _ANSWER_SECONDS) as connection, connection.makefile("rb") as answer:
            return Report.decode(answer.read())
    except (OSError, ValueError):
        return None


def saved(directory: StateDirectory) -> Report:
    """Return the saved report without the troubles of its time, or an empty one."""
    try:
        return replace(Report.decode(directory.read(paths.SAVED_REPORT) or b""), pid=None, in_sync=False, troubles=())
    except ValueError:
        return Report()


def wait_for(directory: StateDirectory, condition: Callable[[Report], bool], seconds: float) -> Report | None:
    """Return the agent's first report that meets the condition, or None if none comes in time."""
    deadline = time.monotonic() + seconds
    while True:
        if (report := live(directory)) and condition(report):
            return report
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.05)
