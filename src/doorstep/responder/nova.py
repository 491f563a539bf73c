"""Asks Nova through HAProxy, which owns TLS, health checks and the queue."""

import asyncio
import time
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from yarl import URL

from doorstep.common.contracts import paths
from doorstep.common.contracts.proxy import AWAY, GAVE_UP, GUEST_HEADER, HOLD_SECONDS, RETRY_HEADER
from doorstep.responder.answers import gave_up

_RETRY_SECONDS = 0.25
_PER_HOP = frozenset(("connection", "content-length", "keep-alive", "transfer-encoding", GUEST_HEADER.lower()))


@dataclass(frozen=True, slots=True)
class Document:
    status: int
    headers: tuple[tuple[str, str], ...]
    body: bytes

    def response(self) -> web.Response:
        return web.Response(status=self.status, headers=self.headers, body=self.body)


class NovaClient:
    def __init__(self) -> None:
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
        document = await self.fetch(request, request.method, request.raw_path)
        return document.response() if document else gave_up()

    async def fetch(self, request: web.BaseRequest, method: str, target: str) -> Document | None:
        """Ask with the identity that HAProxy put on `request`. Return None if Nova stays away.

        Anything but a GET is repeated only while it is certain not to have reached Nova.
        """
        headers = [(name, value) for name, value in request.headers.items() if name.lower() not in _PER_HOP]
        path, _, query = target.partition("?")
        if not path.startswith("/"):
            path = request.rel_url.raw_path
        url = URL.build(scheme="http", host="nova", path=path, query_string=query, encoded=True)
        body = await request.read() if method == request.method else b""
        deadline = time.monotonic() + HOLD_SECONDS
        while time.monotonic() < deadline:
            try:
                async with self._session.request(
                    method, url, headers=headers, data=body or None, allow_redirects=False
                ) as answer:
                    if answer.status not in AWAY:
                        kept = tuple(pair for pair in answer.headers.items() if pair[0].lower() not in _PER_HOP)
                        return Document(answer.status, kept, await answer.read())
                    undelivered = answer.status == GAVE_UP
            except aiohttp.ClientError as error:
                undelivered = isinstance(error, aiohttp.ClientConnectorError)
            if not undelivered and method not in ("GET", "HEAD"):
                break
            await asyncio.sleep(_RETRY_SECONDS)
        return None
