"""Pick a UDP channel's backend for each flow, and track which are well.

UDP has no handshake, so there are three signs. An ICMP refusal is certain. So is a failed TCP check,
where the channel has `health_check_port`. Silence counts only on a channel that has had replies or whose
protocol always has them, and only for the VM that met it, since a server rightly ignores some datagrams.
A backend that is out is still used if all are.
"""

import asyncio
import hashlib
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

REST_SECONDS, _MOST_REST_SECONDS = 10.0, 3600.0
# A resolver gives a server this long.
SILENCE_SECONDS = 5.0
_CHECK_SECONDS = 2.0
# Each check takes a descriptor, and a thousand channels must not take those that guests need.
_CHECKS_AT_ONCE = asyncio.Semaphore(128)


@dataclass(eq=False, slots=True)
class Backend:
    address: tuple[str, int]
    resting_until: float = 0.0
    passes_check: bool = True
    # By share, this is when the oldest datagram since the backend's last reply to anyone was sent.
    unanswered_since: dict[str, float] = field(default_factory=dict)
    # By share, the backend is avoided until this time.
    silent_until: dict[str, float] = field(default_factory=dict)
    # That lasts longer each time, or a client that asks once a minute would always meet a dead backend.
    silent_rest: float = REST_SECONDS

    @property
    def is_up(self) -> bool:
        """One VM's word is not enough."""
        return self.serves("") and len(self.silent_until) < 2

    def serves(self, share: str) -> bool:
        return self.passes_check and time.monotonic() >= self.resting_until and share not in self.silent_until

    def rest(self) -> None:
        self.resting_until = time.monotonic() + REST_SECONDS
        self.unanswered_since.clear()

    def has_replied(self) -> None:
        self.resting_until, self.silent_rest = 0.0, REST_SECONDS
        self.unanswered_since.clear()
        self.silent_until.clear()


class Pool:
    def __init__(self) -> None:
        self.backends: list[Backend] = []
        self.has_replies = False
        self._balance, self._turns = "instance", itertools.count()
        self._check_port: int | None = None
        self._checker: asyncio.Task[None] | None = None

    def update(self, servers: Sequence[tuple[str, int]], check_port: int | None, balance: str) -> None:
        known = {backend.address: backend for backend in self.backends}
        self.backends, self._balance = [known.get(address) or Backend(address) for address in servers], balance
        if check_port != self._check_port:
            self.close()
            self._check_port = check_port
            self._checker = asyncio.create_task(self._check_forever(check_port)) if check_port else None

    def pick(self, share: str) -> Backend | None:
        if len(self.backends) < 2:
            return next(iter(self.backends), None)
        serving = [backend for backend in self.backends if backend.serves(share)]
        candidates = [backend for backend in serving if backend.is_up] or serving or self.backends
        if self._balance == "instance" and serving:
            return min(candidates, key=lambda each: hashlib.sha256(f"{share} {each.address}".encode()).digest())
        return candidates[0 if self._balance == "first" and serving else next(self._turns) % len(candidates)]

    def should_leave(self, backend: Backend, share: str) -> bool:
        if backend not in self.backends:
            return True
        return not backend.serves(share) and any(each.serves(share) for each in self.backends)

    def note_silence(self, now: float) -> None:
        for backend in self.backends:
            backend.silent_until = {share: until for share, until in backend.silent_until.items() if until > now}
            for share, since in list(backend.unanswered_since.items()):
                if now - since > SILENCE_SECONDS:
                    del backend.unanswered_since[share]
                    if self.has_replies:
                        backend.silent_until[share] = now + backend.silent_rest
                        backend.silent_rest = min(4 * backend.silent_rest, _MOST_REST_SECONDS)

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
        async with _CHECKS_AT_ONCE:
            _, writer = await asyncio.wait_for(asyncio.open_connection(backend.address[0], port), _CHECK_SECONDS)
    except OSError:
        backend.passes_check = False
    else:
        backend.passes_check = True
        writer.close()
