"""Ask the issuer for a guest's identity token. The host signs nothing, and only says who is asking."""

import aiohttp
from aiohttp import web

from doorstep.common.contracts import issuance, paths
from doorstep.common.contracts.proxy import AWAY, Resource
from doorstep.common.contracts.table import GuestEntry
from doorstep.responder.allowances import LIMITED, Allowances
from doorstep.responder.answers import plain, too_many, unavailable
from doorstep.responder.table import LiveTable
from doorstep.responder.upstream import Upstream


class IdentityTokens:
    def __init__(self, known: LiveTable) -> None:
        self._table, self._issuer = known, Upstream(paths.ISSUER_SOCKET)
        self._requests = Allowances(0, 0)

    async def answer(self, request: web.BaseRequest, guest: GuestEntry) -> web.Response:
        query = request.raw_path.partition("?")[2]
        if request.method not in ("GET", "HEAD"):
            return plain(405, "Only GET is allowed here.", {"Allow": "GET"})
        if request.headers.get("Metadata", "").lower() != "true":
            return plain(400, "Send the header Metadata: true.")
        if len(query) > issuance.MAX_QUERY_LENGTH or not request.query.get("audience"):
            return plain(400, f"Give an audience of 1 to {issuance.MAX_AUDIENCE_LENGTH} characters.")
        if await request.read():
            return plain(400, "Send no body.")
        if not guest.is_own_nic:
            return plain(403, "Only a VM's own NIC gets an identity token.")
        if not self._admits(guest.share):
            LIMITED[Resource.IDENTITY_TOKENS] += 1
            return too_many()
        claim = issuance.claim_headers(guest)
        try:
            document = await self._issuer.ask("GET", f"{issuance.ISSUER_PATH}?{query}", claim)
        except aiohttp.ClientError:
            return unavailable()
        return unavailable() if document.status in AWAY else document.response()

    def _admits(self, share: str) -> bool:
        if not (per_minute := self._table.settings.tokens_per_minute):
            return True
        if self._requests.rate != per_minute / 60:
            self._requests = Allowances(per_minute / 60, per_minute)
        return self._requests.take(share)
