"""Serve DNS over TCP. HAProxy has applied the guest's limits, and names its slot in a PROXY line."""

import asyncio
import contextlib

from doorstep.common.model.addresses import slot_of
from doorstep.common.model.channels import DNS_PORT
from doorstep.responder.lease import Lease
from doorstep.responder.resolver.names import Names
from doorstep.responder.table import LiveTable
from doorstep.responder.udp.flows import Channel
from doorstep.responder.udp.relay import Relay

_CONNECT_SECONDS = 2


class Streams:
    def __init__(self, known: LiveTable, lease: Lease, relay: Relay, names: Names) -> None:
        self._table, self._lease, self._relay, self._names = known, lease, relay, names

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        backend: asyncio.StreamWriter | None = None
        copying: asyncio.Task[None] | None = None
        with contextlib.suppress(OSError, EOFError), contextlib.ExitStack() as stack:
            stack.callback(writer.close)
            slot = slot_of((await reader.readuntil()).split()[2].decode()) or 0
            while (query := await _read(reader)) and await self._lease.wait():
                key, channel = self._relay.route(DNS_PORT, slot)
                if channel is None:
                    return
                answer = self._names.answer(query, self._table.guests[key], bool(channel.pool.backends))
                if answer is None and backend is None:
                    answers, backend = await _connect(channel, self._table.share_of(key))
                    copying = asyncio.create_task(_copy(answers, writer))
                    stack.callback(backend.close)
                    stack.callback(copying.cancel)
                await _write(backend, query) if answer is None and backend else await _write(writer, answer or b"")
            # The guest has closed its half, and may still be waiting for answers.
            if backend and copying:
                backend.write_eof()
                await copying


async def _connect(channel: Channel, share: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    for backend in dict.fromkeys(filter(None, (channel.pool.pick(share), *channel.pool.backends))):
        with contextlib.suppress(OSError):
            return await asyncio.wait_for(asyncio.open_connection(*backend.address), _CONNECT_SECONDS)
    raise ConnectionError


async def _copy(answers: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Whole messages are copied, since Doorstep's own answers go between them."""
    with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
        while answer := await _read(answers):
            await _write(writer, answer)


async def _read(reader: asyncio.StreamReader) -> bytes:
    try:
        return await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
    except asyncio.IncompleteReadError:
        return b""


async def _write(writer: asyncio.StreamWriter, message: bytes) -> None:
    if not message or writer.is_closing():
        raise ConnectionError
    writer.write(len(message).to_bytes(2) + message)
    await writer.drain()
