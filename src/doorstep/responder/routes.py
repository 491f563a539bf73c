"""Take each request that HAProxy sends the long way: wait for the lease, find the guest, judge, and answer."""

import contextlib
import re
import time
from collections import Counter

from aiohttp import web

from doorstep.common.contracts import proxy
from doorstep.common.contracts.guards import PROXY_HEADERS, TOKEN_HEADER, TTL_HEADER, Guard
from doorstep.common.contracts.lease import now as uptime
from doorstep.common.contracts.table import GuestEntry
from doorstep.common.model.addresses import FORWARDED_V4
from doorstep.common.model.policy import USUAL_HOP_LIMIT
from doorstep.responder import guards, tokens
from doorstep.responder.answers import plain, send, unavailable
from doorstep.responder.documents import Documents
from doorstep.responder.guards import Kind, Verdict
from doorstep.responder.identity import IdentityTokens
from doorstep.responder.lease import Lease
from doorstep.responder.metadata import Metadata
from doorstep.responder.nova import target_of
from doorstep.responder.table import LiveTable
from doorstep.responder.turns import Turns, count_subports

_HOPS = {address: hops for hops, address in enumerate(FORWARDED_V4, 1)}


class Routes:
    def __init__(self, known: LiveTable, lease: Lease, metadata: Metadata) -> None:
        self.documents = Documents(known)
        self.refused: Counter[str] = Counter()
        self.would_stop: Counter[str] = Counter()
        # This many requests are in progress that may change something.
        self.writes = 0
        self._table, self._lease, self._metadata = known, lease, metadata
        self._identity, self._turns = IdentityTokens(known), Turns()

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        key, now = request.headers.get(proxy.GUEST_HEADER, ""), time.time
        is_guests = proxy.SOURCE_HEADER in request.headers
        if not await self._lease.wait():
            return unavailable()
        if key not in self._table.guests:
            await self._table.change_in([key], proxy.HOLD_SECONDS)
        if (guest := self._table.guests.get(key)) is None:
            return unavailable()
        seconds_left = tokens.seconds_left(request.headers.get(TOKEN_HEADER, ""), guest.token_keys, now())
        asked = _describe(request, seconds_left is not None, guest.window_end is None or uptime() < guest.window_end)
        verdict = guards.judge(asked, guest.policy, self._table.settings.aliases) if is_guests else Verdict()
        if guard := verdict.refused_by:
            self.refused[guard] += 1
            message = f"Refused by the metadata policy ({guard}): {guards.REASONS[guard]}."
            return plain(401 if guard == Guard.TOKENS else 403, message, {proxy.REFUSED_HEADER: guard})
        async with contextlib.AsyncExitStack() as turn:
            if asked.kind == Kind.NOVA and "_data.json" in request.path and (subports := self._subports(guest)):
                # The turn lasts until the answer has been read, since it takes memory until then.
                await turn.enter_async_context(self._turns.take(self._table.share_of(key), subports))
            response = await self._serve(request, asked.kind, key, guest)
            if seconds_left is not None and asked.kind != Kind.SESSION_TOKEN:
                response.headers[TTL_HEADER] = str(seconds_left)
            self._mark(response, verdict)
            return await send(request, response)

    async def _serve(self, request: web.BaseRequest, kind: Kind, key: str, guest: GuestEntry) -> web.Response:
        if kind == Kind.SESSION_TOKEN:
            return _session_token(request, guest)
        if kind == Kind.IDENTITY and self._table.settings.tokens_per_minute is not None:
            return await self._identity.answer(request, guest)
        if kind != Kind.NOVA:
            return await self.documents.answer(request, key, guest)
        if guest.instance_id is None:
            return plain(404, "This port belongs to no instance.")
        is_write = request.method not in ("GET", "HEAD")
        self.writes += is_write
        try:
            return await self._metadata.answer(request, guest)
        finally:
            self.writes -= is_write

    def _subports(self, guest: GuestEntry) -> int:
        document = self._table.trunks.get(guest.vm or "")
        return count_subports(document.trunks) if document else 0

    def _mark(self, response: web.Response, verdict: Verdict) -> None:
        if 0 < verdict.hop_limit < USUAL_HOP_LIMIT:
            response.headers[proxy.HOPS_HEADER] = str(verdict.hop_limit)
        if self._table.settings.audit and verdict.would_stop:
            self.would_stop.update(verdict.would_stop)
            response.headers[proxy.WOULD_STOP_HEADER] = ",".join(verdict.would_stop)


def _describe(request: web.BaseRequest, has_valid_token: bool, is_booting: bool) -> guards.Request:
    """A request that is meant for a proxy names its host in the target, and may have no Host header."""
    headers, authority = request.headers, re.match(r"(?:[^/]+//([^/]*))?", request.raw_path)
    return guards.Request(
        path=target_of(request).partition("?")[0],
        host=",".join(headers.getall("Host", ())) or (authority and authority[1]) or "",
        proxy_headers=frozenset(name for name in PROXY_HEADERS if name in headers),
        token=headers.get(TOKEN_HEADER, ""),
        has_valid_token=has_valid_token,
        is_booting=is_booting,
        hops=_HOPS.get(headers.get(proxy.DESTINATION_HEADER, ""), 0),
    )


def _session_token(request: web.BaseRequest, guest: GuestEntry) -> web.Response:
    if request.method != "PUT":
        return plain(405, "A token is asked for with PUT.", {"Allow": "PUT"})
    written = request.headers.get(TTL_HEADER, "")
    if not re.fullmatch(r"[0-9]{1,5}", written) or not 1 <= (seconds := int(written)) <= tokens.MAX_SECONDS:
        return plain(400, f"{TTL_HEADER} must be a number from 1 to {tokens.MAX_SECONDS}.")
    token = tokens.issue(guest.token_keys[0], seconds, time.time())
    return web.Response(body=token.encode(), content_type="text/plain", headers={TTL_HEADER: str(seconds)})
