"""Every route can give these answers."""

import contextlib
import logging
import time

from aiohttp import web

from doorstep.common.contracts.proxy import GAVE_UP

LOG = logging.getLogger("doorstep.responder")
_QUIET_SECONDS = 60.0
_MOST_COMPLAINTS = 100
_PIECE_BYTES = 32768
_complaints: set[str] = set()
_complaints_since = 0.0


def plain(status: int, message: str, **headers: str) -> web.Response:
    names = {name.replace("_", "-"): value for name, value in headers.items()}
    return web.Response(status=status, text=f"{message}\n", headers=names)


def gave_up() -> web.Response:
    """HAProxy turns this into 503."""
    return web.Response(status=GAVE_UP, reason="Gave Up")


async def send_shared(request: web.BaseRequest, body: bytes, headers: dict[str, str]) -> web.StreamResponse:
    """Send a large body in pieces. aiohttp would copy all of it for each guest that is slow to read."""
    if len(body) <= _PIECE_BYTES or request.method == "HEAD":
        return web.Response(body=body, headers=headers)
    response = web.StreamResponse(headers=headers)
    response.content_length = len(body)
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        for start in range(0, len(body), _PIECE_BYTES):
            await response.write(body[start : start + _PIECE_BYTES])
    return response


def complain(message: str) -> None:
    """Guests can cause a complaint at will, so each is logged once a minute, and only so many."""
    global _complaints_since
    if time.monotonic() - _complaints_since > _QUIET_SECONDS:
        _complaints_since = time.monotonic()
        _complaints.clear()
    if message not in _complaints and len(_complaints) < _MOST_COMPLAINTS:
        _complaints.add(message)
        LOG.warning("%s", message)
