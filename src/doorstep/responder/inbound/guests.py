"""Open connections into guests, within each VM's share, and end those that are no longer allowed."""

import asyncio
import contextlib
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable, Set
from typing import Any, NamedTuple

from doorstep.common.contracts.grants import is_granted
from doorstep.common.contracts.table import ChannelEntry, GuestEntry
from doorstep.common.model.addresses import slot_to_dial
from doorstep.responder.inbound import heads
from doorstep.responder.inbound.heads import RefusalError
from doorstep.responder.lease import Lease
from doorstep.responder.table import LiveTable

CONNECTIONS_PER_VM, CONNECT_SECONDS = 32, 5
Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Target(NamedTuple):
    """A caller with these names may reach this guest by this channel."""

    caller: Set[str]
    listener: str
    channel: ChannelEntry
    key: str
    guest: GuestEntry


class Guests:
    def __init__(self, known: LiveTable, lease: Lease, gateway_socket: Callable[[int], socket.socket]) -> None:
        self._table, self._lease, self._gateway_socket = known, lease, gateway_socket
        self._open: dict[asyncio.Task[Any], Target] = {}
        self._shares: Counter[str] = Counter()
        self._channels: dict[str, ChannelEntry] = {}
        known.observers.append(self._follow_table)
        self._follow_table()

    def channels_of(self, caller: Set[str]) -> dict[str, ChannelEntry]:
        return {listener: each for listener, each in self._channels.items() if not caller.isdisjoint(each.callers)}

    def target(self, caller: Set[str], listener: str, key: str) -> Target | None:
        channel, guest = self._channels.get(listener), self._table.guests.get(key)
        if channel and guest and guest.confirmed_instance_id and not caller.isdisjoint(channel.callers):
            return (
                Target(caller, listener, channel, key, guest)
                if is_granted(self._table.grants, listener, guest)
                else None
            )
        return None

    @contextlib.asynccontextmanager
    async def connect(self, target: Target) -> AsyncIterator[Stream]:
        """The task that is in this block is cancelled when the target is no longer allowed."""
        share, task = target.guest.share, asyncio.current_task()
        if self._shares[share] >= CONNECTIONS_PER_VM:
            raise RefusalError(429, f"The VM has {CONNECTIONS_PER_VM} inbound connections already.")
        assert task is not None
        self._shares[share], self._open[task] = self._shares[share] + 1, target
        try:
            reader, writer = await self._dial(target)
            with contextlib.ExitStack() as stack:
                stack.callback(writer.transport.abort)
                # Without the lease, a successor at the same address could have been the one that answered.
                if not await self._lease.wait():
                    raise RefusalError(503, "The host's agent is not running.")
                yield reader, writer
        finally:
            del self._open[task]
            self._shares -= Counter([share])

    async def _dial(self, target: Target) -> Stream:
        address = slot_to_dial(target.guest.slots, target.guest.link_local)
        connection = self._gateway_socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        try:
            connection.setblocking(False)
            async with asyncio.timeout(CONNECT_SECONDS):
                # The event loop would look the address up first, in the host's own namespace.
                connection.connect_ex((address, target.channel.port))
                await _writable(connection)
            if error := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(error, "")
            return await asyncio.open_connection(sock=connection.dup(), limit=heads.MAX_BYTES)
        except TimeoutError:
            raise RefusalError(504, "The guest does not answer. A security group may lack a rule.") from None
        except OSError:
            raise RefusalError(502, f"Nothing listens on port {target.channel.port} in the guest.") from None
        finally:
            connection.close()

    def _follow_table(self) -> None:
        self._channels = {listener: each for listener, each in self._table.channels.items() if each.callers}
        for task, each in self._open.items():
            if not self.target(each.caller, each.listener, each.key):
                task.cancel()


async def _writable(connection: socket.socket) -> None:
    loop, is_ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_writer(connection.fileno(), is_ready.set)
    try:
        await is_ready.wait()
    finally:
        loop.remove_writer(connection.fileno())
