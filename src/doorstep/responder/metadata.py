"""Serve Nova's paths, from Nova or from `metadata_dir`, with what Doorstep adds to them."""

import asyncio
import gzip
import json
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
from doorstep.common.model.addresses import METADATA_V4, is_ipv4
from doorstep.common.model.channels import KMS_PORT
from doorstep.hypervisor.passwords import MAX_BYTES, Passwords
from doorstep.responder import instances, trunk_documents
from doorstep.responder.answers import complain, plain, unavailable
from doorstep.responder.nova import NovaClient, target_of
from doorstep.responder.table import LiveTable
from doorstep.responder.turns import merged
from doorstep.responder.upstream import Document

_WITH_TRUNKS = re.compile(r"(/openstack/[\w-]+)/(meta_data|network_data)\.json", re.ASCII)
_PASSWORD = re.compile(r"/openstack/[\w-]+/password", re.ASCII)
_RETRY_SECONDS = 0.25


class Metadata:
    def __init__(
        self, known: LiveTable, nova: NovaClient, instances_root: Path | None, passwords: Passwords | None
    ) -> None:
        self._table, self._nova, self._root, self._passwords = known, nova, instances_root, passwords

    async def answer(self, request: web.BaseRequest, guest: GuestEntry) -> web.Response:
        path = posixpath.normpath("/" + request.path.lstrip("/"))
        if self._root and _PASSWORD.fullmatch(path):
            return await self._password(request, guest, path, self._passwords) if self._passwords else unavailable()
        if self._root and request.method not in ("GET", "HEAD"):
            return plain(405, "Only the password can be written.", {"Allow": "GET, HEAD"})
        found = _WITH_TRUNKS.fullmatch(path)
        names_kms = found and found[2] == "meta_data" and self._table.has_kms(guest)
        wanted = found if guest.vm in self._table.trunks or names_kms else None
        # A HEAD needs the length of the merged document.
        method = "GET" if wanted and request.method == "HEAD" else request.method
        document = await self._fetch(request, guest, method, path, target_of(request))
        trunks = self._table.trunks.get(guest.vm or "")
        if document and document.status == 200 and wanted:
            try:
                document = _with_kms_host(document) if names_kms else document
                document = await self._merge(request, guest, document, wanted, trunks.trunks) if trunks else document
            except (ValueError, OSError, EOFError, zlib.error):
                complain(f"{wanted[2]}.json of instance {guest.instance_id} cannot take Doorstep's additions")
                document = None
        return document.response() if document else unavailable()

    async def _password(
        self, request: web.BaseRequest, guest: GuestEntry, path: str, passwords: Passwords
    ) -> web.Response:
        if request.method not in ("GET", "HEAD", "POST"):
            return plain(405, "A password is read with GET, and set with POST.", {"Allow": "GET, HEAD, POST"})
        # Only a guest that may read the instance's folder has a password.
        document = await self._fetch(request, guest, "GET", path, path)
        if document is None or document.status != 200:
            return document.response() if document else unavailable()
        instance_id, posted = guest.instance_id or "", await request.read()
        try:
            if request.method != "POST":
                return replace(document, body=passwords.read(instance_id)).response()
            if len(posted) > MAX_BYTES:
                return plain(400, f"The password is over {MAX_BYTES} bytes.")
            # An empty one sets nothing, so writing it would only let a guest keep the disk busy.
            is_new = passwords.set_once(instance_id, posted) if posted else not passwords.read(instance_id)
        except OSError as error:
            complain(f"the password of instance {instance_id} cannot be kept: {error.strerror}")
            return unavailable()
        return document.response() if is_new else plain(409, "The password is already set.")

    async def _merge(
        self,
        request: web.BaseRequest,
        guest: GuestEntry,
        document: Document,
        wanted: re.Match[str],
        trunks: Sequence[TrunkEntry],
    ) -> Document | None:
        if wanted[2] == "meta_data":
            body = await merged(trunk_documents.add_trunk_details, _decoded(document), trunks)
        else:
            path = f"{wanted[1]}/meta_data.json"
            meta_data = await self._fetch(request, guest, "GET", path, path)
            if meta_data is None or meta_data.status != 200:
                return None
            if not trunk_documents.wants_links(_decoded(meta_data), self._table.settings.trunk_links):
                return document
            body = await merged(trunk_documents.add_vlan_links, _decoded(document), trunks)
        return _with_body(document, body)

    async def _fetch(
        self, request: web.BaseRequest, guest: GuestEntry, method: str, path: str, target: str
    ) -> Document | None:
        if self._root is None:
            return await self._nova.fetch(request, guest, method, target)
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


def _with_kms_host(document: Document) -> Document:
    """cloudbase-init prefers the instance's own property of this name."""
    if not isinstance(meta_data := json.loads(_decoded(document)), dict):
        raise ValueError("not an object")
    return _with_body(document, json.dumps({"kms_host": f"{METADATA_V4}:{KMS_PORT}"} | meta_data).encode())


def _with_body(document: Document, body: bytes) -> Document:
    stale = ("content-encoding", "etag", "content-md5")
    return replace(document, body=body, headers=tuple(h for h in document.headers if h[0].lower() not in stale))


def _decoded(document: Document) -> bytes:
    encoding = next((value for name, value in document.headers if name.lower() == "content-encoding"), "")
    return gzip.decompress(document.body) if encoding.lower() == "gzip" else document.body
