"""A VM's share of the responder's time and memory, both of which grow with the subports in an answer."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from doorstep.common.contracts.proxy import Resource
from doorstep.common.contracts.table import TrunkEntry
from doorstep.responder.allowances import LIMITED

# A VM's answers in progress may list this many subports together. One answer is always allowed.
_SUBPORTS = 4096
# An answer of that size is followed by this rest, which is about ten times what it takes to make.
_REST_SECONDS = 0.5
# A merge of more subports than this would hold up other guests, so it runs in a thread.
_QUICK_SUBPORTS = 256
_LARGE_MERGES = ThreadPoolExecutor(1)
# That thread must let the loop run this soon. Python's default is ten times as long.
SWITCH_SECONDS = 0.0005


def count_subports(trunks: Sequence[TrunkEntry]) -> int:
    return sum(len(each.trunk_details.sub_ports) for each in trunks)


async def merged(
    merge: Callable[[bytes, Sequence[TrunkEntry]], bytes], body: bytes, trunks: Sequence[TrunkEntry]
) -> bytes:
    if count_subports(trunks) <= _QUICK_SUBPORTS:
        return merge(body, trunks)
    return await asyncio.get_running_loop().run_in_executor(_LARGE_MERGES, merge, body, trunks)


class Turns:
    def __init__(self) -> None:
        self._free: weakref.WeakValueDictionary[tuple[str, int], asyncio.Semaphore] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def take(self, share: str, subports: int) -> AsyncIterator[None]:
        at_once = max(1, _SUBPORTS // subports)
        free = self._free.setdefault((share, at_once), asyncio.Semaphore(at_once))
        LIMITED[Resource.RESPONDER] += free.locked()
        await free.acquire()
        try:
            yield
        finally:
            asyncio.get_running_loop().call_later(_REST_SECONDS * max(1, subports / _SUBPORTS), free.release)
