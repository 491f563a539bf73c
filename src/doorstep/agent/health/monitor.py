"""Examine the host from a thread of its own, and log each change of health once."""

import logging
import threading
import time
from collections.abc import Callable, Set

from msgspec import Struct

from doorstep.agent import report
from doorstep.agent.health.nova_watch import NovaWatch
from doorstep.agent.health.summary import summarise
from doorstep.common.contracts import host_record
from doorstep.common.contracts.report import Status
from doorstep.common.contracts.troubles import Code
from doorstep.common.health.examination import Examination
from doorstep.common.system.state import StateDirectory

LOG = logging.getLogger(__name__)
_USUAL_SECONDS, _CONFIRM_SECONDS, _POLL_SECONDS = 10.0, 2.0, 0.5


class Verdict(Struct, frozen=True):
    healthy: bool
    codes: frozenset[Code]
    # This is the host's record for the fleet view.
    record: str


class Monitor:
    def __init__(self, current: Callable[[], report.Progress]) -> None:
        # This is None until the first is reached. It is replaced as a whole, so the loop reads it without a lock.
        self.verdict: Verdict | None = None
        self.nova = NovaWatch()
        self._current = current
        self._causes: set[str] = set()
        self._starts: dict[str, int] = {}
        self._ports: Set[str] | None = None

    def start(self) -> None:
        threading.Thread(target=self._run, name="health", daemon=True).start()

    def _run(self) -> None:
        due, known = time.monotonic() + _USUAL_SECONDS, self._news()
        while True:
            time.sleep(_POLL_SECONDS)
            self._log_restarts()
            self._expect_guests()
            if (news := self._news()) != known or time.monotonic() >= due:
                try:
                    is_settled = self._examine()
                except Exception:
                    LOG.exception("the host could not be examined")
                    is_settled = True
                due, known = time.monotonic() + (_USUAL_SECONDS if is_settled else _CONFIRM_SECONDS), news

    def _news(self) -> object:
        """A change in this is worth an examination at once."""
        progress = self._current()
        return progress.outcome.plan is None, {each.code for each in progress.troubles}, progress.api_channels

    def _examine(self) -> bool:
        """Return False for a fault that is new. Repairs pass through faults, so it counts only if it stays."""
        progress = self._current()
        # The loop watches Doorstep's own flows and maps, and reports what it cannot repair.
        status = Examination(
            progress.settings, lambda: report.describe(self._current()), self.nova.check, own_flows=False
        ).status
        codes = frozenset(each.code for each in status.troubles)
        earlier, self._causes = self._causes, {*codes} or {each.port_id for each in status.planned if not each.ready}
        if not status.healthy and not (codes <= earlier and self._causes & earlier):
            return False
        verdict = Verdict(status.healthy, codes, host_record.encode(summarise(status, progress)))
        if self.verdict is None or (verdict.healthy, codes) != (self.verdict.healthy, self.verdict.codes):
            _log(status, progress)
        self.verdict = verdict
        return True

    def _expect_guests(self) -> None:
        progress = self._current()
        if plan := progress.outcome.plan:
            known, self._ports = self._ports, plan.ports.keys()
            if known is not None and not self._ports <= known:
                self.nova.expect_guest(StateDirectory(progress.settings.state_path))

    def _log_restarts(self) -> None:
        """The loop replaces a dead process too quickly for an examination to see it."""
        progress = self._current()
        if progress.outcome.is_complete:
            for name, count in progress.starts:
                if count > self._starts.get(name, count):
                    LOG.warning("%s had ended, and was started again; its log is in the state folder", name)
                self._starts[name] = count


def _log(status: Status, progress: report.Progress) -> None:
    if status.healthy:
        LOG.info("health: healthy")
        return
    # The loop has logged the messages of its own troubles.
    causes = [each.code if each in progress.troubles else f"{each.code}: {each.message}" for each in status.troubles]
    LOG.warning("health: not healthy: %s", "; ".join(causes) or "ports wait for their attachments")
