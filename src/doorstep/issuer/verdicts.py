"""Decide whether a host may speak for a port, and keep each verdict for a short while."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cachetools
from msgspec import Struct

from doorstep.common.contracts.issuance import LOOKUP_SECONDS
from doorstep.issuer.settings import may_be_one_host

# A refusal is kept only briefly, so that a guest that has just moved is not locked out.
CONFIRMED_SECONDS, REFUSED_SECONDS = 60, 3
MOST_VERDICTS = 30_000
THREADS, _LOOKUPS_PER_HOST = 32, 4


class Claim(Struct, frozen=True):
    """A host says this of the guest that asks. Only `hosts` is proved, by the host's certificate."""

    hosts: frozenset[str]
    port_id: str
    instance_id: str
    project_id: str
    network_id: str


class UnavailableError(Exception):
    """No verdict can be had for now."""


class RightsError(UnavailableError):
    """The issuer's account may not read what it needs."""


# An objection has these words if the cloud knows the host by another form of its name.
MISNAMED = "which the host's certificate does not name"


def not_on_host(claim: Claim, source: str, named: str, otherwise: str) -> str:
    is_near = any(may_be_one_host(named, each) for each in claim.hosts)
    return f"{source} calls this host {named}, {MISNAMED}" if is_near else otherwise


# A judge returns why a claim is false, or None if it is true. It may block, or raise UnavailableError.
Judge = Callable[[Claim], str | None]


class Verdicts:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._threads = ThreadPoolExecutor(THREADS, "lookup")
        self._kept: Any = cachetools.TLRUCache(MOST_VERDICTS, _expiry)
        self._pending: dict[Claim, asyncio.Task[str | None]] = {}
        # One host cannot take every thread, nor flood Neutron.
        self._turns: dict[frozenset[str], asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_LOOKUPS_PER_HOST))
        self.lookups = 0

    async def objection(self, claim: Claim) -> str | None:
        """Return why the claim is false, or None. Requests for one claim share one look-up."""
        if (kept := self._kept.get(claim)) is not None:
            return kept or None
        if claim not in self._pending:
            task = self._pending[claim] = asyncio.create_task(self._look_up(claim))
            # Its failure counts as seen, even if all who waited have given up.
            task.add_done_callback(lambda _: self._pending.pop(claim).cancelled() or task.exception())
        try:
            return await asyncio.wait_for(asyncio.shield(self._pending[claim]), LOOKUP_SECONDS)
        except TimeoutError:
            raise UnavailableError("the cloud is slow to answer") from None

    def forget(self) -> None:
        self._kept.clear()

    async def _look_up(self, claim: Claim) -> str | None:
        turns = self._turns[claim.hosts]
        await asyncio.wait_for(turns.acquire(), LOOKUP_SECONDS)
        try:
            self.lookups += 1
            objection = await asyncio.get_running_loop().run_in_executor(self._threads, self._judge, claim)
        finally:
            turns.release()
        self._kept[claim] = objection or ""
        return objection


def _expiry(_: Claim, objection: str, now: float) -> float:
    return now + (REFUSED_SECONDS if objection else CONFIRMED_SECONDS)
