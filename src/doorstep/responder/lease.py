"""Follow the agent's lease, and let requests wait for it."""

import asyncio
import contextlib
from collections.abc import Callable

from doorstep.common.contracts.lease import WAIT_SECONDS, now


class Lease:
    def __init__(self) -> None:
        self.waits = 0
        # These are called at each renewal.
        self.observers: list[Callable[[], None]] = []
        self._end, self._renewed = 0.0, asyncio.Event()

    @property
    def is_held(self) -> bool:
        return now() < self._end

    def renew(self, end: float) -> None:
        self._end = max(self._end, end)
        if self.is_held:
            self._renewed.set()
            self._renewed.clear()
            for observer in self.observers:
                observer()

    async def wait(self) -> bool:
        """Return False if the lease does not return in time."""
        if not self.is_held:
            self.waits += 1
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(WAIT_SECONDS):
                    while not self.is_held:
                        await self._renewed.wait()
        return self.is_held
