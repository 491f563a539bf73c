"""What the loop measures about itself. The metrics' thread only reads it."""

import bisect
import time
from collections import Counter
from collections.abc import Sequence

from doorstep.agent.plan.guests import Guest
from doorstep.agent.reconciler import Outcome
from doorstep.common.changes import Follower


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        # One for each bound, and one for all that is above them.
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.total += value


class Timings:
    def __init__(self) -> None:
        self.reconcile = Histogram((0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10))
        self.time_to_ready = Histogram((0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30))
        # By the code of the step that failed.
        self.errors: Counter[str] = Counter()
        self.last_turn = time.monotonic()
        self._guests = Follower[Guest]()
        self._pending_since: dict[str, float] = {}

    def record(self, started: float, outcome: Outcome) -> None:
        """`started` is when the reconcile began, by the monotonic clock."""
        now = time.monotonic()
        self.reconcile.observe(now - started)
        self.errors.update({trouble.code for trouble in outcome.troubles})
        if outcome.plan is None:
            return
        gone, come = self._guests.changes(outcome.plan.guests)
        for port_id in (come.keys() - gone.keys()) | self._pending_since.keys():
            if port_id in outcome.plan.guests and port_id not in outcome.unready:
                self.time_to_ready.observe(now - self._pending_since.get(port_id, started))
        waiting = [port_id for port_id, each in outcome.plan.skipped.items() if each.waiting]
        pending = (*waiting, *outcome.unready)
        self._pending_since = {port_id: self._pending_since.get(port_id, started) for port_id in pending}
