"""Ask Nova only when there is a reason, since every host does so and each question costs Nova its databases.

Guests' own requests give the reason: an error among their answers. They do not give the verdict,
because any guest can draw a 404 or a 500 from a healthy Nova.
"""

import contextlib
import random
import threading
import time
from collections.abc import Sequence

from doorstep.common.config.settings import Nova
from doorstep.common.contracts.report import PlannedPort
from doorstep.common.contracts.troubles import Trouble
from doorstep.common.errors import HostError
from doorstep.common.health import backends, probe
from doorstep.common.system.haproxy_master import Master
from doorstep.common.system.state import StateDirectory

_IDLE_SECONDS = (480.0, 720.0)
_REST_SECONDS = 9.0
# Guests' requests outlast a short outage, so a first failure is soon tried again.
_FIRST_REST_SECONDS = 1.5


class NovaWatch:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._trouble: Trouble | None = None
        self._asked_under: Nova | None = None
        self._errors = 0
        self._resting_until = self._due = 0.0

    def check(
        self, directory: StateDirectory, nova: Nova, ports: Sequence[PlannedPort], statistics: backends.Statistics
    ) -> Trouble | None:
        # While one thread waits for a slow Nova, the others take the last verdict.
        if self._lock.acquire(blocking=self._asked_under is None):
            try:
                if self._has_reason(nova, backends.nova_errors(statistics)):
                    self._ask(directory, nova, ports)
            finally:
                self._lock.release()
        return self._trouble

    def _has_reason(self, nova: Nova, errors: int) -> bool:
        now = time.monotonic()
        is_suspect = self._trouble is not None or errors != self._errors
        return nova != self._asked_under or now >= self._due or (is_suspect and now >= self._resting_until)

    def _ask(self, directory: StateDirectory, nova: Nova, ports: Sequence[PlannedPort]) -> None:
        was_well = self._trouble is None
        self._trouble, self._asked_under = probe.check_nova(directory, nova, ports, ()), nova
        now = time.monotonic()
        self._resting_until = now + (_FIRST_REST_SECONDS if was_well and self._trouble else _REST_SECONDS)
        self._due = now + random.uniform(*_IDLE_SECONDS)
        # The errors that these questions drew must not be the reason for more.
        with contextlib.suppress(HostError):
            self._errors = backends.nova_errors(Master(directory).statistics())
