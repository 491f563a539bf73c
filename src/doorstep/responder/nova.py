"""Ask Nova for a guest: wait for a place, choose an address, and repeat what fails."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from doorstep.common.contracts import paths, proxy
from doorstep.common.contracts.identity import nova_headers
from doorstep.common.contracts.proxy import AWAY, GAVE_UP, SIGNATURE_HEADER, SIGNATURE_ORDER
from doorstep.common.contracts.table import GuestEntry
from doorstep.responder.allowances import Allowances
from doorstep.responder.answers import too_many
from doorstep.responder.places import Places, ranked
from doorstep.responder.retries import Backoff, Budget
from doorstep.responder.table import LiveTable
from doorstep.responder.upstream import Document, Upstream

_PASSED_ON = ("Accept", "Content-Type", "If-None-Match", "User-Agent")
# An instance may have this many requests a second refused under every signature, and can save up this many.
_REFUSALS = 0.1, 2


@dataclass(frozen=True, slots=True)
class Question:
    method: str
    target: str
    # These have the guest's identity, but for its signature.
    headers: Mapping[str, str]
    signatures: Sequence[str]
    body: bytes = b""
    load: str = ""
    # HAProxy has sent it to Nova already.
    has_failed: bool = False


def target_of(request: web.BaseRequest) -> str:
    """Return the path and the query as the guest spelled them, without any host."""
    return request.raw_path if request.raw_path.startswith("/") else request.rel_url.raw_path_qs


class NovaClient:
    def __init__(self, known: LiveTable) -> None:
        self.upstream = Upstream(paths.NOVA_SOCKET)
        self._places, self._budget, self._refusals = Places(known), Budget(), Allowances(*_REFUSALS)

    async def hold(self, request: web.BaseRequest) -> web.Response:
        """HAProxy sends here each request of the short way that Nova had no room for, or failed."""
        given, document = request.headers, None
        # Otherwise it is one of our own attempts, which could not connect.
        if proxy.ADDRESS_HEADER not in given:
            names = *_PASSED_ON, "X-Forwarded-For", *nova_headers("", "")
            question = Question(
                request.method,
                target_of(request),
                {name: given[name] for name in names if name in given},
                [given.get(SIGNATURE_HEADER, "")],
                await request.read(),
                given.get(proxy.LOAD_HEADER, ""),
                has_failed=given.get("Host") != proxy.UNTRIED,
            )
            document = await self.ask(question)
        return document.response() if document else web.Response(status=GAVE_UP, reason="Gave Up")

    async def fetch(self, request: web.BaseRequest, guest: GuestEntry, method: str, target: str) -> Document | None:
        given = request.headers
        headers = {name: given[name] for name in _PASSED_ON if name in given}
        headers |= nova_headers(guest.instance_id or "", guest.project_id)
        headers["X-Forwarded-For"] = given.get(proxy.SOURCE_HEADER, "")
        body = await request.read() if method == request.method else b""
        return await self.ask(
            Question(method, target, headers, guest.signatures, body, given.get(proxy.LOAD_HEADER, ""))
        )

    async def ask(self, question: Question) -> Document | None:
        """Return None if Nova stays away. Anything but a GET is repeated only if it is certain not to have arrived."""
        project = question.headers.get("X-Tenant-ID", "")
        # A tenant can name any instance, but not in another's project.
        vm = f"{project} {question.headers.get('X-Instance-ID')}"
        backoff, addresses = Backoff(self._budget, vm), ranked(question.load, self._places.in_flight)
        signatures = self._in_turn(question.signatures, vm)
        signed, document = next(signatures), None
        if question.has_failed and not await backoff.wait(reached_nova=False):
            return None
        while True:
            try:
                async with self._places.take(project, vm, len(addresses)):
                    backoff.begin_attempt()
                    document, reached_nova = await self._attempt(
                        question, signed, addresses[backoff.retries % len(addresses)]
                    )
            except TimeoutError:
                refusal = too_many()
                return Document(refusal.status, tuple(refusal.headers.items()), (refusal.text or "").encode())
            if document is None:
                if (reached_nova and question.method not in ("GET", "HEAD")) or not await backoff.wait(reached_nova):
                    return None
            # The other signature goes to the address that refused this one.
            elif document.status != 403 or not (signed := next(signatures, "")):
                return document

    async def _attempt(self, question: Question, signed: str, address: int) -> tuple[Document | None, bool]:
        """Return Nova's answer, if any, and whether the request may have reached it."""
        headers = {**question.headers, SIGNATURE_HEADER: signed, proxy.ADDRESS_HEADER: f"{proxy.NOVA}{address}"}
        self._places.in_flight[address] += 1
        try:
            document = await self.upstream.ask(question.method, question.target, headers, question.body)
        except aiohttp.ClientError as error:
            return None, not isinstance(error, aiohttp.ClientConnectorError)
        finally:
            self._places.in_flight[address] -= 1
        return None if document.status in AWAY else document, document.status != GAVE_UP

    def _in_turn(self, signatures: Sequence[str], vm: str) -> Iterator[str]:
        """Yield the next signature each time that Nova refuses one. If both are wrong, more only add to its load."""
        if len(signatures) < 2:
            yield "".join(signatures)
            return
        yield from (signatures[each] for each in SIGNATURE_ORDER[: None if self._refusals.has_left(vm) else 2])
        self._refusals.spend(vm)
