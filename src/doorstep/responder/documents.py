"""Serve Doorstep's own documents, below /doorstep/v1/."""

import hashlib
import json
import re
import time
from collections.abc import Callable

import msgspec
from aiohttp import web

from doorstep.common.contracts.grants import is_granted
from doorstep.common.contracts.proxy import MAX_WAIT_SECONDS
from doorstep.common.contracts.table import GuestEntry, TrunksDocument
from doorstep.guest.join import single_file
from doorstep.responder.answers import RETRY_SOON, plain, unavailable
from doorstep.responder.long_polls import LongPolls
from doorstep.responder.table import CHANNELS, LiveTable

DEFAULT_WAIT_SECONDS = 60
_PREFIX = "/doorstep/v1"

# This is a body and its ETag.
_Tagged = tuple[bytes, str]


class Documents:
    def __init__(self, known: LiveTable) -> None:
        self._table = known
        self._tool = single_file().encode()
        self.long_polls = LongPolls(known)
        # These are kept by VM, since a trunk's document can be a megabyte, and many may be waiting for it.
        self._rendered: dict[str, tuple[TrunksDocument, _Tagged]] = {}
        known.observers.append(self._forget_old_documents)

    async def answer(self, request: web.BaseRequest, key: str, guest: GuestEntry) -> web.Response:
        if request.method not in ("GET", "HEAD"):
            return plain(405, "Only GET is allowed here.", {"Allow": "GET, HEAD"})
        path = request.path.rstrip("/")
        if path == f"{_PREFIX}/trunks":
            return await self._watch(request, key, self._trunks, [guest.vm or key])
        if path == f"{_PREFIX}/channels":
            return await self._watch(request, key, self._channels, [CHANNELS])
        if path == f"{_PREFIX}/guest":
            return web.Response(body=self._tool, content_type="text/x-python", charset="utf-8")
        if path == _PREFIX:
            return plain(200, "channels\nguest\ntrunks")
        return plain(404, f"No such path. See {_PREFIX}/.")

    async def _watch(
        self, request: web.BaseRequest, key: str, render: Callable[[GuestEntry], _Tagged], topics: list[str]
    ) -> web.Response:
        query = request.query
        wait, seconds = query.get("wait_for_change", "false").lower(), query.get("timeout_sec")
        if wait not in ("true", "false"):
            return plain(400, "wait_for_change must be true or false.")
        if seconds is not None and not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", seconds):
            return plain(400, "timeout_sec must be a number of seconds.")

        def current() -> _Tagged | None:
            guest = self._table.guests.get(key)
            return render(guest) if guest else None

        document = current()
        if document and wait == "true":
            known = query.get("last_etag", document[1]).strip().removeprefix("W/").strip('"')
            deadline = time.monotonic() + min(float(seconds or DEFAULT_WAIT_SECONDS), MAX_WAIT_SECONDS)
            if known == document[1]:
                share = self._table.share_of(key)
                async with self.long_polls.take(share) as place:
                    while (document := current()) and document[1] == known and time.monotonic() < deadline:
                        if not self.long_polls.holds(share, place):
                            return plain(429, "A newer waiting request took this one's place.", RETRY_SOON)
                        await self._table.change_in([key, place, *topics], deadline - time.monotonic())
        if document is None:
            return unavailable()
        body, tag = document
        headers = {"ETag": f'"{tag}"', "Cache-Control": "no-cache"}
        if headers["ETag"] in request.headers.get("If-None-Match", ""):
            return web.Response(status=304, headers=headers)
        return web.Response(body=body, headers={**headers, "Content-Type": "application/json"})

    def _trunks(self, guest: GuestEntry) -> _Tagged:
        vm = guest.vm or ""
        document = self._table.trunks.get(vm)
        if document is None:
            return _tagged(TrunksDocument(()))
        if vm not in self._rendered:
            self._rendered[vm] = document, _tagged(document)
        return self._rendered[vm][1]

    def _forget_old_documents(self) -> None:
        self._rendered = {vm: pair for vm, pair in self._rendered.items() if self._table.trunks.get(vm) is pair[0]}

    def _channels(self, guest: GuestEntry) -> _Tagged:
        table = self._table
        granted = [each for listener, each in table.channels.items() if is_granted(table.grants, listener, guest)]
        listed = [
            {"name": each.name, "protocol": each.protocol, "port": each.port, "description": each.description}
            | {key: getattr(each, key) for key in ("last_port", "names") if getattr(each, key)}
            | ({"direction": "in", "callers": each.callers} if each.callers else {})
            for each in sorted(granted, key=lambda each: (each.name, each.protocol, each.port))
        ]
        return _tagged({"channels": listed})


def _tagged(document: object) -> _Tagged:
    """The tag depends on the content alone, so it holds across restarts and migrations."""
    body = json.dumps(msgspec.to_builtins(document)).encode() + b"\n"
    return body, hashlib.sha256(body).hexdigest()[:20]
