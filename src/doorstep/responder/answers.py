"""Every route can give these answers."""

import logging
import time

from aiohttp import web

from doorstep.common.contracts.proxy import GAVE_UP

LOG = logging.getLogger("doorstep.responder")
_QUIET_SECONDS = 60.0
_MOST_COMPLAINTS = 100
_complaints: set[str] = set()
_complaints_since = 0.0


def plain(status: int, message: str, **headers: str) -> web.Response:
    names = {name.replace("_", "-"): value for name, value in headers.items()}
    return web.Response(status=status, text=f"{message}\n", headers=names)


def gave_up() -> web.Response:
    """HAProxy turns this into 503."""
    return web.Response(status=GAVE_UP, reason="Gave Up")


def complain(message: str) -> None:
    """Guests can cause a complaint at will, so each is logged once a minute, and only so many."""
    global _complaints_since
    if time.monotonic() - _complaints_since > _QUIET_SECONDS:
        _complaints_since = time.monotonic()
        _complaints.clear()
    if message not in _complaints and len(_complaints) < _MOST_COMPLAINTS:
        _complaints.add(message)
        LOG.warning("%s", message)
