"""Serve Nova's paths, for guests with trunks and for `metadata_dir`."""

import asyncio
import gzip
import posixpath
import re
import time
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from aiohttp import web

from doorstep.common.contracts.proxy import HOLD_SECONDS
from doorstep.common.contracts.table import GuestEntry, TrunkEntry
from doorstep.common.errors import InputError
from doorstep.common.model.addresses import is_ipv4
from doorstep.responder import instances, trunk_documents
from doorstep.responder.answers import complain, gave_up, plain
from doorstep.responder.nova import Document, NovaClient
from doorstep.responder.table import LiveTable

_WITH_TRUNKS = re.compile(r"(/openstack/[\w-]+)/(meta_data|network_data)\.json", re.ASCII)
_RETRY_SECONDS = 0.25


class Metadata:
    def __init__(self, known: LiveTable, nova: NovaClient, instances_root: Path | None) -> None:
        self._table, self._nova, self._root = known, nova, instances_root

    async def answer(self, request: web.BaseRequest, guest: GuestEntry) -> web.Response:
        if self._root and request.method not in ("GET", "HEAD"):
            return plain(405, "metadata_dir is read-only.", Allow="GET, HEAD")
        path = posixpath.normpath("/" + request.path.lstrip("/"))
        wanted = _WITH_TRUNKS.fullmatch(path)
        # A HEAD needs the length of the merged document.
        method = "GET" if wanted and request.method == "HEAD" else request.method
        document = await self._fetch(request, guest, method, path, request.raw_path)
        trunks = self._table.trunks.get(guest.vm or "")
        if document and document.status == 200 and wanted and trunks:
            try:
                document = await self._merge(request, guest, document, wanted, trunks.trunks)
            except (ValueError, OSError, EOFError, zlib.error):
                complain(f"{wanted[2]}.json of instance {guest.instance_id} cannot take trunk details")
                document = None
        return document.response() if document else gave_up()

    async def _merge(
        self,
        request: web.BaseRequest,
        guest: GuestEntry,
        document: Document,
        wanted: re.Match[str],
        trunks: Sequence[TrunkEntry],
    ) -> Document | None:
        if wanted[2] == "meta_data":
            body = trunk_documents.add_trunk_details(_decoded(document), trunks)
        else:
            path = f"{wanted[1]}/meta_data.json"
            meta_data = await self._fetch(request, guest, "GET", path, path)
            if meta_data is None or meta_data.status != 200:
                return None
            if not trunk_documents.wants_links(_decoded(meta_data), self._table.settings.trunk_links):
                return document
            body = trunk_documents.add_vlan_links(_decoded(document), trunks)
        stale = ("content-encoding", "etag", "content-md5")
        return replace(document, body=body, headers=tuple(h for h in document.headers if h[0].lower() not in stale))

    async def _fetch(
        self, request: web.BaseRequest, guest: GuestEntry, method: str, path: str, target: str
    ) -> Document | None:
        if self._root is None:
            return await self._nova.fetch(request, method, target)
        # A guest can boot before its folder is written, and would take a 404 as final.
        deadline = time.monotonic() + HOLD_SECONDS
        while True:
            try:
                status, content_type, body = instances.answer(
                    self._root,
                    instance_id=guest.instance_id or "",
                    project_id=guest.project_id,
                    guest_address=next((a for _, a in guest.slots if is_ipv4(a)), ""),
                    path=path,
                )
                return Document(status, (("Content-Type", content_type),), body)
            except InputError as error:
                if time.monotonic() > deadline:
                    complain(str(error))
                    return None
            await asyncio.sleep(_RETRY_SECONDS)


def _decoded(document: Document) -> bytes:
    encoding = next((value for name, value in document.headers if name.lower() == "content-encoding"), "")
    return gzip.decompress(document.body) if encoding.lower() == "gzip" else document.body
