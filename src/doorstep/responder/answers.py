"""Every route can give these answers."""

import contextlib
import logging
import time
from collections.abc import Mapping

from aiohttp import web

from doorstep.common.contracts.proxy import TOO_MANY, UNAVAILABLE

LOG = logging.getLogger("doorstep.responder")
RETRY_SOON = {"Retry-After": "1"}
_QUIET_SECONDS = 60.0
_MOST_COMPLAINTS = 100
_PIECE_BYTES = 32768
_complaints: set[str] = set()
_complaints_since = 0.0


def plain(status: int, message: str, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(status=status, text=f"{message}\n", headers=headers)


def unavailable() -> web.Response:
    return plain(503, UNAVAILABLE, RETRY_SOON)


def too_many() -> web.Response:
    return plain(429, TOO_MANY, RETRY_SOON)


async def send(request: web.BaseRequest, response: web.Response) -> web.StreamResponse:
    """Send a large body in pieces, and wait for that. aiohttp would copy all of it for each guest that is slow."""
    body = response.body
    if not isinstance(body, bytes) or len(body) <= _PIECE_BYTES or request.method == "HEAD":
        return response
    stream = web.StreamResponse(status=response.status, headers=response.headers)
    stream.content_length = len(body)
    with contextlib.suppress(ConnectionError):
        await stream.prepare(request)
        for start in range(0, len(body), _PIECE_BYTES):
            await stream.write(body[start : start + _PIECE_BYTES])
    return stream


def complain(message: str) -> None:
    """Guests can cause a complaint at will, so each is logged once a minute, and only so many."""
    global _complaints_since
    if time.monotonic() - _complaints_since > _QUIET_SECONDS:
        _complaints_since = time.monotonic()
        _complaints.clear()
    if message not in _complaints and len(_complaints) < _MOST_COMPLAINTS:
        _complaints.add(message)
        LOG.warning("%s", message)
