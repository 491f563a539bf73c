"""Picks a UDP channel's backend for each flow, and tracks which are well.

UDP has no handshake, so there are three signs. An ICMP refusal is certain. So is a failed TCP check,
where the channel has `health_check_port`. Silence counts only on a channel that has had replies,
since for many services silence is normal. A backend that is out is still used if all are.
"""

import asyncio
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

REST_SECONDS = 10.0
SILENCE_SECONDS = 2.0
_CHECK_SECONDS = 2.0


@dataclass(eq=False, slots=True)
class Backend:
    address: tuple[str, int]
    resting_until: float = 0.0
    passes_check: bool = True
    # When the oldest datagram since the last reply was sent, or 0.
    unanswered_since: float = 0.0

    @property
    def is_up(self) -> bool:
        return self.passes_check and time.monotonic() >= self.resting_until

    def rest(self) -> None:
        self.resting_until, self.unanswered_since = time.monotonic() + REST_SECONDS, 0.0


class Pool:
    def __init__(self) -> None:
        self.backends: list[Backend] = []
        self.has_replies = False
        self._turns = itertools.count()
        self._check_port: int | None = None
        self._checker: asyncio.Task[None] | None = None

    def update(self, servers: Sequence[tuple[str, int]], check_port: int | None) -> None:
        known = {backend.address: backend for backend in self.backends}
        self.backends = [known.get(address) or Backend(address) for address in servers]
        if check_port != self._check_port:
            self.close()
            self._check_port = check_port
            self._checker = asyncio.create_task(self._check_forever(check_port)) if check_port else None

    def pick(self) -> Backend | None:
        candidates = [backend for backend in self.backends if backend.is_up] or self.backends
        return candidates[next(self._turns) % len(candidates)] if candidates else None

    def should_leave(self, backend: Backend) -> bool:
        return backend not in self.backends or (not backend.is_up and any(each.is_up for each in self.backends))

    def rest_the_silent(self, now: float) -> None:
        for backend in self.backends if self.has_replies else ():
            if backend.unanswered_since and now - backend.unanswered_since > SILENCE_SECONDS:
                backend.rest()

    def close(self) -> None:
        if self._checker:
            self._checker.cancel()
        for backend in self.backends:
            backend.passes_check = True

    async def _check_forever(self, port: int) -> None:
        while True:
            await asyncio.gather(*(_check(backend, port) for backend in self.backends))
            await asyncio.sleep(_CHECK_SECONDS)


async def _check(backend: Backend, port: int) -> None:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(backend.address[0], port), _CHECK_SECONDS)
    except OSError:
        backend.passes_check = False
    else:
        backend.passes_check = True
        writer.close()
