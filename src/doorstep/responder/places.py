"""Share out the places at Nova among the requests that go the long way, and choose each one's address."""

import asyncio
import contextlib
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Mapping

from doorstep.common.contracts.proxy import Resource, places_per_vm
from doorstep.responder.allowances import LIMITED
from doorstep.responder.table import LiveTable


def ranked(load: str, in_flight: Mapping[int, int]) -> list[int]:
    """Return the numbers of Nova's addresses: those that are up, then the others, each with the least busy first.

    `load` is HAProxy's word when it got the request, and `in_flight` what the responder has sent since.
    """
    states = [each.partition(":") for each in load.split(",")] if load else [("1", ":", "0")]
    keys = {n: (is_up != "1", max(int(busy), in_flight[n])) for n, (is_up, _, busy) in enumerate(states)}
    return sorted(keys, key=keys.__getitem__)


class Places:
    def __init__(self, known: LiveTable) -> None:
        self.in_flight: Counter[int] = Counter()
        self._table = known
        self._free: weakref.WeakValueDictionary[tuple[str, int], asyncio.Semaphore] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def take(self, project: str, vm: str, addresses: int) -> AsyncIterator[None]:
        """Raise TimeoutError if none comes free in time."""
        per_vm = places_per_vm(self._table.settings.nova_concurrency)
        shares = (vm, per_vm), (project, 2 * per_vm * addresses)
        semaphores = [self._free.setdefault(each, asyncio.Semaphore(each[1])) for each in shares]
        is_full = any(each.locked() for each in semaphores)
        LIMITED[Resource.NOVA_PLACES] += is_full
        async with contextlib.AsyncExitStack() as taken:
            async with asyncio.timeout(self._table.settings.nova_seconds if is_full else None):
                for each in semaphores:
                    await taken.enter_async_context(each)
            yield
