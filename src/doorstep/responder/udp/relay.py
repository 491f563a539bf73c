"""Relay datagrams between guests and backends. Each flow has its own socket towards its backend."""

import asyncio
import contextlib
import errno
import resource
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from doorstep.common.contracts import lease
from doorstep.common.contracts.grants import is_granted
from doorstep.common.contracts.table import ChannelEntry, UdpBackend, UdpCounters
from doorstep.common.model.addresses import LINK_LOCAL, slot_of
from doorstep.responder.answers import complain
from doorstep.responder.lease import Lease
from doorstep.responder.table import LiveTable
from doorstep.responder.udp.backends import Backend, Pool
from doorstep.responder.udp.backlog import Backlog
from doorstep.responder.udp.proxy_header import proxy_header

# This many datagrams are read from one socket before the others, and HTTP, get their turn.
_BATCH = 64
_LARGEST = 65535
_MOST_FLOWS = 65536
_SWEEP_SECONDS = 0.5


@dataclass(eq=False, slots=True)
class _Flow:
    channel: "_Channel"
    guest_key: str
    share: str
    slot: int
    peer: Any
    # The guest reached this socket of the channel.
    front: socket.socket
    header: bytes
    backend: Backend
    back: socket.socket
    used_at: float
    # The guest last sent a datagram at this time, by the lease's clock.
    heard_at: float = 0.0
    # This is sent again to another backend if this one refuses it.
    unanswered: bytes | None = None


class _Channel:
    def __init__(self, listener: str, entry: ChannelEntry) -> None:
        self.listener, self.entry = listener, entry
        self.fronts: list[socket.socket] = []
        self.flows: dict[Any, _Flow] = {}
        self.pool = Pool()
        self.counts: Counter[str] = Counter()
        self.failure = ""


class Relay:
    def __init__(self, known: LiveTable, held: Lease, gateway_socket: Callable[[int], socket.socket]) -> None:
        self._table, self._gateway_socket = known, gateway_socket
        self._loop = asyncio.get_running_loop()
        self._channels: dict[str, _Channel] = {}
        self._by_share: dict[str, set[_Flow]] = defaultdict(set)
        # The other half of the descriptors is for HTTP.
        self._room = min(_MOST_FLOWS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        # Listening may take half of that, so that flows have the rest.
        self._fronts_left = self._room // 2
        self._lease, self._backlog = held, Backlog()
        held.observers.append(self._backlog.deliver)
        self._sweeper: asyncio.TimerHandle | None = None
        known.observers.append(self._follow_table)
        self._follow_table()

    def counters(self) -> dict[str, UdpCounters]:
        return {
            listener: UdpCounters(
                flows=len(channel.flows),
                **{name: channel.counts[name] for name in ("to_backends", "to_guests", "refused", "evicted")},
                backends=tuple(UdpBackend(each.address, each.is_up) for each in channel.pool.backends),
                failure=channel.failure,
            )
            for listener, channel in self._channels.items()
        }

    def _follow_table(self) -> None:
        wanted = {listener: entry for listener, entry in self._table.channels.items() if entry.protocol == "udp"}
        for listener in self._channels.keys() - wanted.keys():
            self._close_channel(self._channels.pop(listener))
        for listener, entry in wanted.items():
            channel = self._channels.setdefault(listener, _Channel(listener, entry))
            reframed = entry.proxy_protocol != channel.entry.proxy_protocol
            channel.entry = entry
            channel.pool.update(entry.servers, entry.health_check_port)
            for flow in list(channel.flows.values()):
                if reframed or self._owner(channel, flow.slot) != flow.guest_key:
                    self._close(flow)
        if self._sweeper:
            self._sweeper.cancel()
        self._sweep()

    def _owner(self, channel: _Channel, slot: int) -> str | None:
        """Return the key of the guest at this slot, if the channel is open to it."""
        key = self._table.slots.get(slot, ("",))[0]
        guest = self._table.guests.get(key)
        return key if guest and is_granted(self._table.grants, channel.listener, guest) else None

    def _listen(self, channel: _Channel) -> None:
        families = [socket.AF_INET, socket.AF_INET6][: 2 if self._table.settings.ipv6 else 1]
        for family in families[len(channel.fronts) :]:
            if self._fronts_left <= 0:
                raise OSError(errno.EMFILE, "the responder may open too few files; raise its LimitNOFILE")
            front = self._gateway_socket(family)
            try:
                front.setblocking(False)
                front.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**21)
                if family == socket.AF_INET6:
                    front.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                front.bind(("", channel.entry.port))
            except OSError:
                front.close()
                raise
            channel.fronts.append(front)
            self._fronts_left, self._room = self._fronts_left - 1, self._room - 1
            self._loop.add_reader(front.fileno(), self._from_guests, channel, front)

    def _from_guests(self, channel: _Channel, front: socket.socket) -> None:
        now = lease.now()
        must_wait = channel.entry.needs_lease and not self._lease.is_held
        for _ in range(_BATCH):
            try:
                data, peer = front.recvfrom(_LARGEST)
            except OSError:
                break
            flow = channel.flows.get(peer)
            # Anyone with the address can send from the same port, so only a flow that has not paused is still open.
            if must_wait and not (flow and now - flow.heard_at < lease.LEASE_SECONDS):
                self._hold(channel, front, peer, data)
            else:
                self._send(channel, front, peer, data, now)

    def _hold(self, channel: _Channel, front: socket.socket, peer: Any, data: bytes) -> None:
        slot = slot_of(peer[0]) or 0
        key = self._owner(channel, slot)

        def deliver() -> None:
            if front in channel.fronts and self._owner(channel, slot) == key:
                self._send(channel, front, peer, data, lease.now())

        if key is None or not self._backlog.add(self._table.share_of(key), len(data), deliver):
            channel.counts["refused"] += 1

    def _send(self, channel: _Channel, front: socket.socket, peer: Any, data: bytes, heard_at: float) -> None:
        flow = channel.flows.get(peer) or self._open(channel, front, peer)
        if flow is None:
            channel.counts["refused"] += 1
            return
        flow.used_at, flow.heard_at, flow.unanswered = time.monotonic(), heard_at, data
        flow.backend.unanswered_since.setdefault(flow.share, flow.used_at)
        try:
            flow.back.send(flow.header + data)
            channel.counts["to_backends"] += 1
        except OSError as error:
            self._fail_over(flow, error)

    def _from_backend(self, flow: _Flow) -> None:
        channel, received = flow.channel, 0
        for _ in range(_BATCH):
            try:
                data = flow.back.recv(_LARGEST)
            except OSError as error:
                self._fail_over(flow, error)
                break
            received += 1
            with contextlib.suppress(OSError):
                flow.front.sendto(data, flow.peer)
        if received:
            flow.used_at, flow.unanswered = time.monotonic(), None
            flow.backend.has_replied()
            channel.pool.has_replies = True
            channel.counts["to_guests"] += received

    def _fail_over(self, flow: _Flow, error: OSError) -> None:
        # A full buffer or an oversized datagram says nothing of the backend.
        if not isinstance(error, BlockingIOError) and error.errno != errno.EMSGSIZE:
            flow.backend.rest()
            self._move(flow)

    def _move(self, flow: _Flow) -> None:
        pool = flow.channel.pool
        if not pool.should_leave(flow.backend, flow.share):
            return
        self._close(flow)
        if (moved := self._open(flow.channel, flow.front, flow.peer)) and flow.unanswered is not None:
            moved.unanswered = flow.unanswered
            moved.backend.unanswered_since.setdefault(moved.share, time.monotonic())
            with contextlib.suppress(OSError):
                moved.back.send(moved.header + flow.unanswered)

    def _open(self, channel: _Channel, front: socket.socket, peer: Any) -> _Flow | None:
        slot = slot_of(peer[0]) or 0
        key = self._owner(channel, slot)
        if key is None:
            return None
        share = self._table.share_of(key)
        backend = channel.pool.pick(share)
        if backend is None or not self._make_room(share):
            return None
        try:
            back = _connected(backend.address)
        except OSError:
            backend.rest()
            return None
        header = self._header(channel, slot, peer) if channel.entry.proxy_protocol else b""
        flow = channel.flows[peer] = _Flow(
            channel, key, share, slot, peer, front, header, backend, back, time.monotonic()
        )
        self._by_share[share].add(flow)
        self._room -= 1
        self._loop.add_reader(back.fileno(), self._from_backend, flow)
        return flow

    def _make_room(self, share: str) -> bool:
        """A resolver uses a new port for each query, so at the limit the VM's idlest flow gives way."""
        own = self._by_share.get(share, ())
        if len(own) >= self._table.settings.udp_flows or self._room <= 0:
            crowded = own if self._room > 0 else max(self._by_share.values(), key=len, default=())
            if not crowded:
                return False
            idlest = min(crowded, key=lambda flow: flow.used_at)
            idlest.channel.counts["evicted"] += 1
            self._close(idlest)
        return True

    def _header(self, channel: _Channel, slot: int, peer: Any) -> bytes:
        key, address = self._table.slots[slot]
        if address == LINK_LOCAL:
            interface_id = socket.inet_pton(socket.AF_INET6, peer[0].partition("%")[0])[8:]
            address = socket.inet_ntop(socket.AF_INET6, b"\xfe\x80" + bytes(6) + interface_id)
        return proxy_header(address, peer[1], channel.entry.port, self._table.guests[key].proxy_id())

    def _sweep(self) -> None:
        now = time.monotonic()
        for channel in self._channels.values():
            try:
                self._listen(channel)
                channel.failure = ""
            except OSError as error:
                channel.failure = f"channel {channel.entry.name!r} cannot listen: {error.strerror}"
                complain(channel.failure)
            channel.pool.note_silence(now)
            pairs = {(flow.backend, flow.share) for flow in channel.flows.values()}
            leaving = {pair for pair in pairs if channel.pool.should_leave(*pair)}
            for flow in list(channel.flows.values()):
                if channel.flows.get(flow.peer) is not flow:
                    continue
                if now - flow.used_at > channel.entry.idle_timeout:
                    self._close(flow)
                elif (flow.backend, flow.share) in leaving:
                    # The guest has had time to send it again itself.
                    flow.unanswered = None
                    self._move(flow)
        self._sweeper = self._loop.call_later(_SWEEP_SECONDS, self._sweep) if self._channels else None

    def _close(self, flow: _Flow) -> None:
        self._loop.remove_reader(flow.back.fileno())
        flow.back.close()
        del flow.channel.flows[flow.peer]
        self._room += 1
        self._by_share[flow.share].discard(flow)
        if not self._by_share[flow.share]:
            del self._by_share[flow.share]

    def _close_channel(self, channel: _Channel) -> None:
        for flow in list(channel.flows.values()):
            self._close(flow)
        while channel.fronts:
            self._loop.remove_reader((front := channel.fronts.pop()).fileno())
            front.close()
            self._fronts_left, self._room = self._fronts_left + 1, self._room + 1
        channel.pool.close()


def _connected(address: tuple[str, int]) -> socket.socket:
    back = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET, socket.SOCK_DGRAM)
    try:
        back.setblocking(False)
        back.connect(address)
    except OSError:
        back.close()
        raise
    return back
