"""Bounds each port's waiting requests.

A guest that reboots leaves its requests waiting, and nothing shows that they are dead. So at the
limit a new request waits a second and then takes the place of the oldest.
"""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator

from doorstep.responder.table import LiveTable

_DELAY_SECONDS = 1.0


class LongPolls:
    def __init__(self, known: LiveTable) -> None:
        self._table = known
        self._serials = itertools.count()
        # These are each guest's places, oldest first.
        self._taken: dict[str, dict[str, None]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._taken.values()))

    def holds(self, guest: str, place: str) -> bool:
        return place in self._taken.get(guest, ())

    @contextlib.asynccontextmanager
    async def take(self, guest: str) -> AsyncIterator[str]:
        """Yield the place, which is also a topic of the table: it is woken when the place is lost."""
        if self._is_full(guest):
            await asyncio.sleep(_DELAY_SECONDS)
        while self._is_full(guest):
            oldest = next(iter(self._taken[guest]))
            self._leave(guest, oldest)
            self._table.wake(oldest)
        place = f"place {next(self._serials)}"
        self._taken.setdefault(guest, {})[place] = None
        try:
            yield place
        finally:
            self._leave(guest, place)

    def _is_full(self, guest: str) -> bool:
        return 0 < self._table.settings.long_polls <= len(self._taken.get(guest, ()))

    def _leave(self, guest: str, place: str) -> None:
        self._taken.get(guest, {}).pop(place, None)
        if not self._taken.get(guest):
            self._taken.pop(guest, None)
