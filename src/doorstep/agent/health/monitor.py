"""Examine the host for all of the agent's readers: the log, Neutron and the metrics."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Set

from msgspec import Struct

from doorstep.agent import report
from doorstep.agent.health.nova_checks import NovaChecks
from doorstep.agent.health.nova_watch import BOOT_SECONDS, NovaWatch
from doorstep.agent.health.summary import summarise
from doorstep.common.contracts import host_record
from doorstep.common.contracts.report import Status
from doorstep.common.contracts.troubles import Code
from doorstep.common.errors import HostError
from doorstep.health.examination import Examination
from doorstep.health.tracker import Tracker

LOG = logging.getLogger(__name__)
_USUAL_SECONDS, _CONFIRM_SECONDS, _POLL_SECONDS = 10.0, 2.0, 1.0
_FOLLOW_SECONDS = 2.0


class Verdict(Struct, frozen=True):
    healthy: bool
    codes: frozenset[Code]
    # This is the host's record for the fleet view.
    record: str


class Monitor:
    def __init__(self, current: Callable[[], report.Progress], tracker: Tracker, checks: NovaChecks) -> None:
        # This is None until the first is reached. It is replaced as a whole, so the loop reads it without a lock.
        self.verdict: Verdict | None = None
        self._current, self._tracker, self._checks, self._nova = current, tracker, checks, NovaWatch()
        self._due = time.monotonic() + _USUAL_SECONDS
        self._starts: dict[str, int] = {}
        self._ports: Set[str] | None = None

    def start(self) -> None:
        threading.Thread(target=self._examine_forever, name="health", daemon=True).start()
        threading.Thread(target=self._follow_forever, name="checks", daemon=True).start()

    def examine(self) -> Examination:
        """Any thread may ask. A fault that is new changes no verdict, since repairs pass through faults."""
        progress = self._current()
        # The loop watches Doorstep's own flows and maps, and reports what it cannot repair.
        seen = Examination(progress.settings, lambda: report.describe(self._current()), self._nova.check, False)
        status, codes = seen.status, frozenset(each.code for each in seen.status.troubles)
        causes: dict[str, Code | None] = dict.fromkeys(
            codes or (port.port_id for port in status.planned if not port.ready)
        )
        lasting = self._tracker.lasting("host", causes)
        is_settled = status.healthy or (bool(lasting) and codes <= set(lasting))
        self._due = time.monotonic() + (_USUAL_SECONDS if is_settled else _CONFIRM_SECONDS)
        if is_settled:
            earlier, self.verdict = (
                self.verdict,
                Verdict(status.healthy, codes, host_record.encode(summarise(status, progress))),
            )
            if earlier is None or (status.healthy, codes) != (earlier.healthy, earlier.codes):
                _log(status, progress)
        return seen

    def _examine_forever(self) -> None:
        known = self._news()
        while True:
            time.sleep(_POLL_SECONDS)
            if (news := self._news()) != known or time.monotonic() >= self._due:
                known = news
                try:
                    self.examine()
                except Exception:
                    LOG.exception("the host could not be examined")
                    self._due = time.monotonic() + _USUAL_SECONDS

    def _follow_forever(self) -> None:
        """This has a thread of its own, since an examination may wait for a slow Nova."""
        while True:
            time.sleep(_FOLLOW_SECONDS)
            self._log_restarts()
            self._expect_guests()
            if not (settings := self._current().settings).metadata_dir:
                with contextlib.suppress(HostError):
                    self._checks.follow(settings.nova)

    def _news(self) -> object:
        """A change in this is worth an examination at once."""
        progress = self._current()
        return progress.outcome.plan is None, {each.code for each in progress.troubles}, progress.api_channels

    def _expect_guests(self) -> None:
        progress = self._current()
        if plan := progress.outcome.plan:
            known, self._ports = self._ports, plan.ports.keys()
            if known is not None and not self._ports <= known:
                # A new guest should find it known which of Nova's addresses are up.
                self._checks.wake(BOOT_SECONDS)
                self._nova.expect_guest()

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
