"""A VM's share of the responder's time and memory, both of which grow with the subports in an answer."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator

from doorstep.common.contracts.proxy import Resource
from doorstep.responder.allowances import LIMITED

# A VM's answers in progress may list this many subports together. One answer is always allowed.
_SUBPORTS = 4096
# An answer of that size is followed by this rest, which is about ten times what it takes to make.
_REST_SECONDS = 0.5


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
