"""Bound each VM's waiting requests.

A guest that reboots leaves its requests waiting, and nothing shows that they are dead. So at the
limit a new request waits a second and then takes the place of the oldest.
"""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator

from doorstep.common.contracts.proxy import Resource
from doorstep.responder.allowances import LIMITED
from doorstep.responder.table import LiveTable

_DELAY_SECONDS = 1.0


class LongPolls:
    def __init__(self, known: LiveTable) -> None:
        self._table = known
        self._serials = itertools.count()
        # These are each VM's places, oldest first.
        self._taken: dict[str, dict[str, None]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._taken.values()))

    def holds(self, share: str, place: str) -> bool:
        return place in self._taken.get(share, ())

    @contextlib.asynccontextmanager
    async def take(self, share: str) -> AsyncIterator[str]:
        """Yield the place, which is also a topic of the table: it is woken when the place is lost."""
        if self._is_full(share):
            LIMITED[Resource.LONG_POLLS] += 1
            await asyncio.sleep(_DELAY_SECONDS)
        while self._is_full(share):
            oldest = next(iter(self._taken[share]))
            self._leave(share, oldest)
            self._table.wake(oldest)
        place = f"place {next(self._serials)}"
        self._taken.setdefault(share, {})[place] = None
        try:
            yield place
        finally:
            self._leave(share, place)

    def _is_full(self, share: str) -> bool:
        return 0 < self._table.settings.long_polls <= len(self._taken.get(share, ()))

    def _leave(self, share: str, place: str) -> None:
        self._taken.get(share, {}).pop(place, None)
        if not self._taken.get(share):
            self._taken.pop(share, None)
