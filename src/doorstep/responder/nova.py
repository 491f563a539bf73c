"""Ask Nova through HAProxy, which owns TLS, health checks and the queue."""

import random
from dataclasses import dataclass, replace

import aiohttp
from aiohttp import web
from yarl import URL

from doorstep.common.contracts import paths
from doorstep.common.contracts.proxy import (
    AWAY,
    GAVE_UP,
    GUEST_HEADER,
    REFUSED_BOTH,
    RETRY_HEADER,
    SECOND_SIGNATURE_HEADER,
    SIGNATURE_HEADER,
    TURN_HEADER,
)
from doorstep.responder.answers import gave_up
from doorstep.responder.retries import Backoff, Budget
from doorstep.responder.signatures import Signatures

_PER_HOP = frozenset(
    ("connection", "content-length", "keep-alive", "transfer-encoding", GUEST_HEADER.lower(), TURN_HEADER.lower())
) | {SIGNATURE_HEADER.lower(), SECOND_SIGNATURE_HEADER.lower()}


@dataclass(frozen=True, slots=True)
class Document:
    status: int
    headers: tuple[tuple[str, str], ...]
    body: bytes

    def response(self) -> web.Response:
        return web.Response(status=self.status, headers=self.headers, body=self.body)


class NovaClient:
    def __init__(self) -> None:
        self._budget = Budget()
        self._signatures = Signatures()
        self._session = aiohttp.ClientSession(
            # The responder's working directory is HAProxy's root.
            connector=aiohttp.UnixConnector(paths.NOVA_SOCKET, force_close=True, limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

    async def retry(self, request: web.BaseRequest) -> web.Response:
        """HAProxy sends here each request that Nova did not take, and each GET that it failed."""
        if RETRY_HEADER in request.headers:
            # One of our own attempts has come back round.
            return gave_up()
        document = await self.fetch(request, request.method, request.raw_path, has_failed=True)
        if document and document.status == 403:
            document = replace(document, status=REFUSED_BOTH)
        return document.response() if document else gave_up()

    async def fetch(
        self, request: web.BaseRequest, method: str, target: str, has_failed: bool = False
    ) -> Document | None:
        """Ask with the identity that HAProxy put on `request`. Return None if Nova stays away.

        Anything but a GET is repeated only while it is certain not to have reached Nova.
        """
        first, second = request.headers.get(SIGNATURE_HEADER, ""), request.headers.get(SECOND_SIGNATURE_HEADER)
        turn = int(request.headers.get(TURN_HEADER) or random.getrandbits(16))
        document = None
        for signed in self._signatures.in_turn(first, second, first_was_sent=has_failed and method in ("GET", "HEAD")):
            # With two secrets, the likely failure is a refusal, and then there is nothing to wait for.
            document = await self._fetch_signed(request, method, target, signed, turn, has_failed and not second)
            if document is None or document.status != 403:
                break
        return document

    async def _fetch_signed(
        self, request: web.BaseRequest, method: str, target: str, signed: str, first_turn: int, has_failed: bool
    ) -> Document | None:
        headers = [(name, value) for name, value in request.headers.items() if name.lower() not in _PER_HOP]
        headers.append((SIGNATURE_HEADER, signed))
        path, _, query = target.partition("?")
        if not path.startswith("/"):
            path = request.rel_url.raw_path
        url = URL.build(scheme="http", host="nova", path=path, query_string=query, encoded=True)
        body = await request.read() if method == request.method else b""
        # A tenant can name any instance, but not in another's project.
        vm = " ".join(request.headers.get(name, "") for name in ("X-Tenant-ID", "X-Instance-ID"))
        backoff = Backoff(self._budget, vm)
        if has_failed and not await backoff.wait(reached_nova=False):
            return None
        while True:
            # The other signature must go to the server that refused the first.
            is_steered = backoff.retries or SECOND_SIGNATURE_HEADER in request.headers
            turn = [(TURN_HEADER, str(first_turn + backoff.retries))] if is_steered else []
            try:
                async with self._session.request(
                    method, url, headers=headers + turn, data=body or None, allow_redirects=False
                ) as answer:
                    if answer.status not in AWAY:
                        kept = tuple(pair for pair in answer.headers.items() if pair[0].lower() not in _PER_HOP)
                        return Document(answer.status, kept, await answer.read())
                    reached_nova = answer.status != GAVE_UP
            except aiohttp.ClientError as error:
                reached_nova = not isinstance(error, aiohttp.ClientConnectorError)
            if (reached_nova and method not in ("GET", "HEAD")) or not await backoff.wait(reached_nova):
                return None
