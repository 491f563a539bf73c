"""Serve the host's listener for inbound channels: streams, scrapes and the list of targets."""

import asyncio
import contextlib
import json
import re
import ssl
from collections.abc import Callable, Mapping, Set

from doorstep.common.config import credentials
from doorstep.common.contracts import inbound
from doorstep.common.contracts.table import InboundSettings
from doorstep.responder.inbound import heads
from doorstep.responder.inbound.guests import Guests, Target
from doorstep.responder.inbound.heads import RefusalError
from doorstep.responder.lease import Lease
from doorstep.responder.table import LiveTable

SCRAPE_SECONDS, MAX_ANSWER_BYTES = 60, 64 * 2**20
_IDLE_SECONDS, _HANDSHAKE_SECONDS, _PIECE_BYTES = 330, 10, 65536
_REQUEST, _STATUS = re.compile(r"([A-Z]+) ([!-~]+) HTTP/1\.[01]"), re.compile(r"HTTP/1\.[01] ([2-5]\d\d)(?: .*)?")
_STREAM, _PATH = re.compile(r"([^:]+):(\d{1,5})"), re.compile(r"/channels/([^/]+)/(?:targets|ports/([^/]+)(/.*))")
_INSTANCE = re.compile(rf"(?<=[?&]){inbound.INSTANCE_PARAMETER}=([^&]*)&?")
# The caller's credentials are not the guest's to see, and the guest's redirects not the caller's to follow.
_TO_GUEST, _FROM_GUEST = ("accept", "accept-encoding", "user-agent"), ("content-type", "content-encoding")
_NO_TARGET = "No such guest on this host has a channel open to you."


class Listener:
    def __init__(self, known: LiveTable, lease: Lease, guests: Guests, log: Callable[[bytes], None]) -> None:
        self._table, self._lease, self._guests, self._log = known, lease, guests, log

    async def start(self, settings: InboundSettings) -> asyncio.Server:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.verify_mode, tls.num_tickets = ssl.CERT_REQUIRED, 0
        tls.load_verify_locations(cadata=settings.callers_ca)
        credentials.load_certificate(tls, settings.certificate.encode())
        return await asyncio.start_server(
            self._serve,
            *settings.listen,
            ssl=tls,
            ssl_handshake_timeout=_HANDSHAKE_SECONDS,
            backlog=1024,
            limit=heads.MAX_BYTES,
        )

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        listed = writer.get_extra_info("peercert").get("subjectAltName", ())
        caller = frozenset(name.lower().removesuffix(".") for kind, name in listed if kind == "DNS")
        # A scraper keeps its connection, so each target is logged only once for it.
        logged: set[str] = set()
        with (
            contextlib.closing(writer),
            contextlib.suppress(OSError, EOFError, ValueError, RuntimeError, asyncio.CancelledError),
        ):
            while True:
                async with asyncio.timeout(_IDLE_SECONDS):
                    request, fields = await heads.read(reader, _REQUEST)
                try:
                    if not await self._lease.wait():
                        raise RefusalError(503, "The host's agent is not running.")
                    if request[1] == "CONNECT" and (place := _STREAM.fullmatch(request[2])):
                        target = self._find(caller, place[1], fields.get(inbound.INSTANCE_HEADER), port=int(place[2]))
                        self._note(target, writer, set())
                        await self._stream(target, reader, writer)
                        return
                    if request[1] != "GET" or "transfer-encoding" in fields or fields.get("content-length", "0") != "0":
                        writer.write(heads.whole_answer(405, b"Only CONNECT, and GET with no body.\n"))
                        return
                    await self._get(caller, request[2], fields, writer, logged)
                except RefusalError as refusal:
                    writer.write(heads.whole_answer(refusal.status, f"{refusal.message}\n".encode()))
                await writer.drain()

    async def _get(
        self, caller: Set[str], path: str, fields: Mapping[str, str], writer: asyncio.StreamWriter, logged: set[str]
    ) -> None:
        if not (found := _PATH.fullmatch(path)):
            raise RefusalError(404, "No such path. See /channels/NAME/targets.")
        if found[2] is None:
            writer.write(heads.whole_answer(200, self._targets(caller, found[1], fields), "application/json"))
            return
        instance = _INSTANCE.search(found[3])
        target = self._find(caller, found[2], instance[1] if instance else None, name=found[1])
        self._note(target, writer, logged)
        await self._scrape(target, _INSTANCE.sub("", found[3]).rstrip("?&"), fields, writer)

    def _find(self, caller: Set[str], port_id: str, instance_id: str | None, name: str = "", port: int = 0) -> Target:
        for listener, channel in self._guests.channels_of(caller).items():
            if channel.name == name or channel.port == port:
                target = self._guests.target(caller, listener, self._table.keys.get(port_id.lower(), ""))
                if target and instance_id in (None, target.guest.instance_id):
                    return target
        raise RefusalError(403, _NO_TARGET)

    def _targets(self, caller: Set[str], name: str, fields: Mapping[str, str]) -> bytes:
        listeners = [listener for listener, each in self._guests.channels_of(caller).items() if each.name == name]
        if not listeners:
            raise RefusalError(403, "No such channel is open to you.")
        guests = (
            guest
            for key, guest in self._table.guests.items()
            if any(self._guests.target(caller, each, key) for each in listeners)
        )
        return json.dumps([inbound.target(fields.get("host", ""), name, each) for each in guests]).encode()

    def _note(self, target: Target, writer: asyncio.StreamWriter, logged: set[str]) -> None:
        if target.key + target.listener not in logged:
            logged.add(target.key + target.listener)
            caller, peer = min(target.caller & set(target.channel.callers)), writer.get_extra_info("peername")[0]
            self._log(
                inbound.log_line(target.channel.name, target.guest, target.channel.port, f"{caller}@{peer}").encode()
            )

    async def _stream(self, target: Target, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async with self._guests.connect(target) as (from_guest, to_guest):
            writer.write(heads.written("HTTP/1.1 200 OK", {}))
            copies = [asyncio.create_task(_copy(*ends)) for ends in ((reader, to_guest), (from_guest, writer))]
            try:
                # TLS has no half-close here, so the end of either side is the end of both.
                await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for each in copies:
                    each.cancel()

    async def _scrape(self, target: Target, path: str, fields: Mapping[str, str], writer: asyncio.StreamWriter) -> None:
        """HTTP/1.0 leaves the guest no framing to get wrong. An answer that breaks off ends the caller's connection."""
        async with self._guests.connect(target) as (answer, question), asyncio.timeout(SCRAPE_SECONDS):
            passed = {name: fields[name] for name in _TO_GUEST if name in fields}
            question.write(
                heads.written(f"GET {path} HTTP/1.0", {"Host": f"localhost:{target.channel.port}", **passed})
            )
            try:
                status, theirs = await heads.read(answer, _STATUS)
                length = int(theirs.get("content-length", -1))
            except (ValueError, EOFError, ConnectionError):
                raise RefusalError(502, "The guest's answer is not HTTP.") from None
            own = {name: theirs[name] for name in _FROM_GUEST if name in theirs}
            if status[1] in ("204", "304"):
                writer.write(heads.written(f"HTTP/1.1 {status[1]} ", own))
                return
            # Each write costs a TLS record and a packet, so the head and the end go with a piece of the body.
            unsent, size = heads.written(f"HTTP/1.1 {status[1]} ", own | {"Transfer-Encoding": "chunked"}), 0
            while size != length and (piece := await answer.read(length - size if length > 0 else _PIECE_BYTES)):
                if (size := size + len(piece)) > MAX_ANSWER_BYTES:
                    raise ConnectionError
                unsent += b"%x\r\n%b\r\n" % (len(piece), piece)
                if size != length:
                    writer.write(unsent)
                    unsent = b""
                    await writer.drain()
            if size < length:
                raise ConnectionError
            writer.write(unsent + b"0\r\n\r\n")


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        while piece := await reader.read(_PIECE_BYTES):
            writer.write(piece)
            await writer.drain()
