"""Decide when a request that Nova failed may be sent again, so that retries never add much to an outage."""

import asyncio
import random
import time

from doorstep.common.contracts.proxy import HOLD_SECONDS, Resource
from doorstep.responder.allowances import LIMITED, Allowances

# The retries are due at these parts of the hold. The first is soon, since a stale connection fails once.
_DUE = (0.01, 0.06, 0.18, 0.45, 1.0)
_JITTER = 0.2
# These are failed retries a second, and how many can be saved up.
HOST_BUDGET, VM_BUDGET = (10, 100), (1, 10)


class Budget:
    """Only a retry that reaches Nova and fails is counted. One that is refused costs Nova nothing."""

    def __init__(self) -> None:
        self._host, self._vms = Allowances(*HOST_BUDGET), Allowances(*VM_BUDGET)

    def allows(self, vm: str) -> bool:
        allowed = self._host.has_left() and self._vms.has_left(vm)
        LIMITED[Resource.NOVA_RETRIES] += not allowed
        return allowed

    def charge(self, vm: str) -> None:
        # The retries that were already in flight must not spend more than the VM's share for it.
        if self._vms.has_left(vm):
            self._host.spend()
        self._vms.spend(vm)


class Backoff:
    """These are the retries of one request."""

    def __init__(self, budget: Budget, vm: str) -> None:
        self.retries = 0
        self._budget, self._vm = budget, vm
        self._attempt_began = time.monotonic()
        # The hold begins with the first attempt, however long that has waited for a place.
        self._began: float | None = None
        self._due = list(_DUE)

    def begin_attempt(self) -> None:
        self._attempt_began = time.monotonic()

    async def wait(self, reached_nova: bool) -> bool:
        """Call this after a failed attempt. It returns True when the next is due, and False if there is none."""
        if reached_nova and self.retries:
            self._budget.charge(self._vm)
        # The next attempt may take as long as the last, and the guest should have its 503 in time.
        self._began = self._began or self._attempt_began
        latest = self._began + HOLD_SECONDS - (time.monotonic() - self._attempt_began)
        while self._due and (now := time.monotonic()) < latest:
            due = self._began + HOLD_SECONDS * self._due.pop(0) * random.uniform(1 - _JITTER, 1)
            await asyncio.sleep(min(due, latest) - now)
            if self._budget.allows(self._vm):
                self.retries += 1
                return True
        return False
