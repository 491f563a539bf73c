"""Send a request through one of HAProxy's sockets. HAProxy owns TLS, health checks and the queue."""

from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from yarl import URL

_PER_HOP = frozenset(("connection", "keep-alive", "transfer-encoding"))
# A kept connection holds an old worker of HAProxy's back for this long.
_IDLE_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Document:
    status: int
    headers: tuple[tuple[str, str], ...]
    body: bytes

    def response(self) -> web.Response:
        return web.Response(status=self.status, headers=self.headers, body=self.body)


class Upstream:
    def __init__(self, socket_name: str) -> None:
        self.session = aiohttp.ClientSession(
            # The responder's working directory is HAProxy's root.
            connector=aiohttp.UnixConnector(socket_name, keepalive_timeout=_IDLE_SECONDS, limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

    async def ask(self, method: str, target: str, headers: Mapping[str, str], body: bytes = b"") -> Document:
        """Read the whole answer, so that no server waits for a guest. Raise aiohttp.ClientError if there is none."""
        path, _, query = target.partition("?")
        url = URL.build(scheme="http", host="haproxy", path=path, query_string=query, encoded=True)
        async with self.session.request(method, url, headers=headers, data=body or None, allow_redirects=False) as got:
            dropped = _PER_HOP if method == "HEAD" else _PER_HOP | {"content-length"}
            kept = tuple(pair for pair in got.headers.items() if pair[0].lower() not in dropped)
            return Document(got.status, kept, await got.read())
