"""Ask Nova only when there is a reason, since every host does so and each question costs Nova its databases.

Guests' own requests give the reason: an error among their answers. They do not give the verdict,
because any guest can draw a 404 or a 500 from a healthy Nova. A fault is followed closely only while guests need Nova.
"""

import contextlib
import random
import threading
import time
from collections.abc import Sequence
from functools import partial

from doorstep.common.config.settings import Nova
from doorstep.common.contracts import proxy
from doorstep.common.contracts.report import PlannedPort
from doorstep.common.contracts.troubles import Trouble
from doorstep.common.errors import HostError
from doorstep.health import backends, probe
from doorstep.hypervisor.haproxy_master import Master
from doorstep.hypervisor.state import StateDirectory

_IDLE_SECONDS = (480.0, 720.0)
_REST_SECONDS = 9.0
# A guest that has just been plugged is likely to ask within this time.
BOOT_SECONDS = 60
# Guests' requests outlast a short outage, so a first failure is soon tried again.
_FIRST_REST_SECONDS = 1.5


class NovaWatch:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._trouble: Trouble | None = None
        self._asked_under: Nova | None = None
        self._errors = self._guests_requests = 0
        self._resting_until = self._idle_until = self._booting_until = self._due = 0.0

    def expect_guest(self) -> None:
        self._booting_until = time.monotonic() + BOOT_SECONDS

    def check(
        self, directory: StateDirectory, nova: Nova, ports: Sequence[PlannedPort], statistics: backends.Statistics
    ) -> Trouble | None:
        # While one thread waits for a slow Nova, the others take the last verdict.
        if self._lock.acquire(blocking=self._asked_under is None):
            try:
                self._follow(directory, nova, ports, statistics)
            finally:
                self._lock.release()
        return self._trouble

    def _follow(
        self, directory: StateDirectory, nova: Nova, ports: Sequence[PlannedPort], statistics: backends.Statistics
    ) -> None:
        now, was_well = time.monotonic(), self._trouble is None
        guests_requests, own_requests = backends.nova_requests(statistics)
        is_needed = nova.check_interval or guests_requests != self._guests_requests or now < self._booting_until
        is_suspect = not was_well or backends.nova_errors(statistics) != self._errors
        ask = partial(probe.check_nova, directory, nova)
        if nova != self._asked_under or now >= self._due or (is_suspect and is_needed and now >= self._resting_until):
            self._trouble, self._due = ask(ports, statistics), now + random.uniform(*_IDLE_SECONDS)
        elif is_suspect and now >= self._idle_until:
            # One instance is enough to show that nothing has changed.
            instances = [port for port in ports if port.instance_id]
            if ask(random.sample(instances, min(1, len(instances))), statistics) != self._trouble:
                self._trouble = ask(ports, statistics)
        else:
            return
        self._asked_under, asked = nova, 1
        # The errors that these questions drew must not be the reason for more.
        with contextlib.suppress(HostError):
            statistics = Master(directory).statistics()
            self._errors = backends.nova_errors(statistics)
            asked = max(1, backends.nova_requests(statistics)[1] - own_requests)
        self._guests_requests, now = guests_requests, time.monotonic()
        self._resting_until, self._idle_until = now + _REST_SECONDS, now + asked * proxy.REST_SECONDS
        if was_well and self._trouble:
            self._resting_until = self._idle_until = now + _FIRST_REST_SECONDS
