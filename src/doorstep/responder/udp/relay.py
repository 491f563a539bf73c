"""Relay datagrams between guests and backends. Each flow has its own socket towards its backend."""

import asyncio
import contextlib
import errno
import resource
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from doorstep.common.contracts import lease
from doorstep.common.contracts.grants import is_granted
from doorstep.common.contracts.table import GuestEntry, UdpBackend, UdpCounters, Usage
from doorstep.common.model.addresses import LINK_LOCAL, is_alias, slot_of
from doorstep.responder.answers import complain
from doorstep.responder.lease import Lease
from doorstep.responder.table import LiveTable
from doorstep.responder.udp.backends import Backend
from doorstep.responder.udp.backlog import Backlog
from doorstep.responder.udp.flows import Channel, Flow, Front, Share
from doorstep.responder.udp.proxy_header import proxy_header

# This many datagrams are read from one socket before the others, and HTTP, get their turn.
_BATCH = 64
_LARGEST = 65535
_MOST_FLOWS = 65536
_SWEEP_SECONDS = 0.5
# This returns the answer to a guest's DNS query, nothing to drop it, or None to pass it to the channel's backends.
Resolve = Callable[[bytes, GuestEntry, bool], bytes | None]


class Relay:
    def __init__(
        self,
        known: LiveTable,
        held: Lease,
        gateway_socket: Callable[[int], socket.socket],
        log: Callable[[bytes], None] | None = None,
        resolve: Resolve | None = None,
    ) -> None:
        self._table, self._gateway_socket, self._log, self._resolve = known, gateway_socket, log, resolve
        self._loop = asyncio.get_running_loop()
        self._channels: dict[str, Channel] = {}
        self._by_port: dict[int, list[Channel]] = {}
        self._fronts: dict[tuple[int, int], Front] = {}
        # A port that cannot be listened on maps to the cause.
        self._failures: dict[int, str] = {}
        self._routes: dict[tuple[int, str], Channel | None] = {}
        self._shares: dict[tuple[str, Channel], Share] = defaultdict(Share)
        # The other half of the descriptors is for HTTP.
        self._room = min(_MOST_FLOWS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        # Listening may take half of that, so that flows have the rest.
        self._most_fronts = self._room // 2
        self._lease, self._backlog = held, Backlog()
        held.observers.append(self._backlog.deliver)
        self._sweeper: asyncio.TimerHandle | None = None
        known.observers.append(self._follow_table)
        self._follow_table()

    def counters(self) -> dict[str, UdpCounters]:
        return {
            listener: UdpCounters(
                **{name: channel.counts[name] for name in ("flows", "to_backends", "to_guests", "refused", "evicted")},
                backends=tuple(UdpBackend(each.address, each.is_up) for each in channel.pool.backends),
                failure=next(filter(None, map(self._failures.get, channel.entry.ports)), ""),
            )
            for listener, channel in self._channels.items()
        }

    def usage(self) -> dict[str, Usage]:
        return {key: each for channel in self._channels.values() for key, each in channel.usage().items()}

    def route(self, port: int, slot: int) -> tuple[str, Channel | None]:
        """Return the key of the guest at this slot, and the channel that it has on this port."""
        key = self._table.slots.get(slot, ("",))[0]
        if (guest := self._table.guests.get(key)) is None:
            return key, None
        if (port, guest.audience) not in self._routes:
            granted = (
                each for each in self._by_port.get(port, ()) if is_granted(self._table.grants, each.listener, guest)
            )
            self._routes[port, guest.audience] = next(granted, None)
        return key, self._routes[port, guest.audience]

    def _follow_table(self) -> None:
        earlier, self._channels, self._by_port, self._routes = self._channels, {}, defaultdict(list), {}
        for listener, entry in self._table.channels.items():
            if entry.protocol == "udp" or (entry.protocol == "dns" and self._resolve):
                channel = self._channels[listener] = (
                    earlier.pop(listener) if listener in earlier else Channel(listener, entry)
                )
                channel.entry = entry
                channel.pool.update(entry.servers, entry.health_check_port, entry.balance)
                for port in entry.ports:
                    self._by_port[port].append(channel)
        for channel in earlier.values():
            channel.pool.close()
        for flow in self._flows():
            is_reframed = flow.channel.entry.proxy_protocol != bool(flow.header)
            if is_reframed or self.route(flow.front.port, flow.slot) != (flow.guest_key, flow.channel):
                self._close(flow)
        for key in [key for key, front in self._fronts.items() if front.port not in self._by_port]:
            self._release(self._fronts.pop(key).socket)
        if self._sweeper:
            self._sweeper.cancel()
        self._sweep()

    def _flows(self) -> list[Flow]:
        return [flow for front in self._fronts.values() for flow in front.flows.values()]

    def _listen(self, port: int, family: int) -> None:
        if len(self._fronts) >= self._most_fronts:
            raise OSError(errno.EMFILE, "the responder may open too few files; raise its LimitNOFILE")
        listening = self._gateway_socket(family)
        try:
            listening.setblocking(False)
            listening.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**21)
            if family == socket.AF_INET6:
                listening.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            listening.bind(("", port))
        except OSError:
            listening.close()
            raise
        front = self._fronts[port, family] = Front(listening, port)
        self._room -= 1
        self._loop.add_reader(listening.fileno(), self._from_guests, front)

    def _from_guests(self, front: Front) -> None:
        now, is_held = lease.now(), self._lease.is_held
        for _ in range(_BATCH):
            try:
                data, peer = front.socket.recvfrom(_LARGEST)
            except OSError:
                break
            flow, slot = front.flows.get(peer), slot_of(peer[0]) or 0
            key, channel = self.route(front.port, slot)
            if channel is None:
                self._by_port[front.port][0].counts["refused"] += 1
            # Anyone with the address can send from the same port, so only a flow that has not paused is still open.
            elif is_held or not channel.entry.needs_lease or (flow and now - flow.heard_at < lease.LEASE_SECONDS):
                self._send(channel, key, front, peer, data, now)
            else:
                self._hold(channel, key, front, peer, data)

    def _hold(self, channel: Channel, key: str, front: Front, peer: Any, data: bytes) -> None:
        def deliver() -> None:
            if front.socket.fileno() >= 0 and self.route(front.port, slot_of(peer[0]) or 0) == (key, channel):
                self._send(channel, key, front, peer, data, lease.now())

        if not self._backlog.add(self._table.share_of(key), len(data), deliver):
            channel.counts["refused"] += 1

    def _send(self, channel: Channel, key: str, front: Front, peer: Any, data: bytes, heard_at: float) -> None:
        guest = self._table.guests[key]
        used = channel.used[guest.project_id]
        used[1] += len(data)
        is_query = self._resolve and channel.entry.protocol == "dns"
        if (
            is_query
            and self._resolve
            and (answer := self._resolve(data, guest, bool(channel.pool.backends))) is not None
        ):
            channel.counts["to_guests" if answer else "refused"] += 1
            used[2] += len(answer)
            with contextlib.suppress(OSError):
                if answer:
                    front.socket.sendto(answer, peer)
        elif flow := front.flows.get(peer) or self._open(channel, key, front, peer):
            flow.used_at, flow.heard_at, flow.unanswered = time.monotonic(), heard_at, data
            flow.bytes_in += len(data)
            self._shares[flow.share, channel].touch(flow)
            self._pass_on(flow, len(channel.pool.backends))
        else:
            channel.counts["refused"] += 1

    def _pass_on(self, flow: Flow, attempts: int) -> None:
        backend = flow.backend
        backend.unanswered_since.setdefault(flow.share, time.monotonic())
        try:
            if backend not in flow.backs:
                host, port = backend.address
                flow.backs[backend] = _connected(host, port + flow.front.port - flow.channel.entry.port)
                self._room -= 1
                self._loop.add_reader(flow.backs[backend].fileno(), self._from_backend, flow, backend)
            flow.backs[backend].send(flow.header + (flow.unanswered or b""))
            flow.channel.counts["to_backends"] += 1
        except OSError as error:
            self._fail_over(flow, backend, error, attempts - 1)

    def _from_backend(self, flow: Flow, backend: Backend) -> None:
        channel = flow.channel
        try:
            data = flow.backs[backend].recv(_LARGEST)
        except OSError as error:
            self._fail_over(flow, backend, error, len(channel.pool.backends))
            return
        with contextlib.suppress(OSError):
            flow.front.socket.sendto(data, flow.peer)
        flow.used_at, flow.unanswered, channel.pool.has_replies = time.monotonic(), None, True
        flow.bytes_out += len(data)
        channel.used[flow.guest.project_id][2] += len(data)
        channel.counts["to_guests"] += 1
        backend.has_replied()
        self._shares[flow.share, channel].touch(flow)

    def _fail_over(self, flow: Flow, backend: Backend, error: OSError, attempts: int) -> None:
        # A full buffer or an oversized datagram says nothing of the backend, nor does one closed port of a range.
        is_first_port = flow.front.port == flow.channel.entry.port
        if is_first_port and not isinstance(error, BlockingIOError) and error.errno != errno.EMSGSIZE:
            backend.rest()
            if self._move(flow) and flow.unanswered is not None and attempts:
                self._pass_on(flow, attempts)

    def _move(self, flow: Flow) -> bool:
        pool = flow.channel.pool
        if is_moved := pool.should_leave(flow.backend, flow.share):
            if (backend := pool.pick(flow.share)) is None:
                self._close(flow)
                return False
            flow.backend = backend
        return is_moved

    def _open(self, channel: Channel, key: str, front: Front, peer: Any) -> Flow | None:
        guest, share, slot = self._table.guests[key], self._table.share_of(key), slot_of(peer[0]) or 0
        backend = channel.pool.pick(share)
        if backend is None or not self._make_room(self._shares[share, channel]):
            return None
        header, now = b"", time.monotonic()
        if channel.entry.proxy_protocol:
            header = proxy_header(self._address(guest, slot, peer), peer[1], front.port, guest.proxy_id())
        flow = front.flows[peer] = Flow(channel, key, guest, share, slot, peer, front, header, backend, now, now)
        channel.counts["flows"] += 1
        channel.used[guest.project_id][0] += 1
        return flow

    def _make_room(self, own: Share) -> bool:
        """A resolver uses a new port for each query, so at the limit the VM's idlest flow gives way."""
        if len(own) >= self._table.settings.udp_flows or self._room <= 0:
            crowded = own if self._room > 0 else max(self._shares.values(), key=len)
            if not crowded:
                return False
            idlest = crowded.idlest()
            idlest.channel.counts["evicted"] += 1
            self._close(idlest)
        return True

    def _address(self, guest: GuestEntry, slot: int, peer: Any) -> str:
        address = dict(guest.slots).get(slot, "")
        if address == LINK_LOCAL and not is_alias(peer[0]):
            interface_id = socket.inet_pton(socket.AF_INET6, peer[0].partition("%")[0])[8:]
            return socket.inet_ntop(socket.AF_INET6, b"\xfe\x80" + bytes(6) + interface_id)
        return guest.link_local if address == LINK_LOCAL else address

    def _sweep(self) -> None:
        now, self._failures = time.monotonic(), {}
        for port, channels in self._by_port.items():
            for family in (socket.AF_INET, socket.AF_INET6)[: 1 + self._table.settings.ipv6]:
                try:
                    if (port, family) not in self._fronts:
                        self._listen(port, family)
                except OSError as error:
                    self._failures[port] = f"channel {channels[0].entry.name!r} cannot listen: {error.strerror}"
                    complain(self._failures[port])
        for channel in self._channels.values():
            channel.pool.note_silence(now)
        for flow in self._flows():
            if now - flow.used_at > flow.channel.entry.idle_timeout:
                self._close(flow)
            else:
                # After a silence, the guest has had time to send its datagram again itself.
                self._move(flow)
        self._sweeper = self._loop.call_later(_SWEEP_SECONDS, self._sweep) if self._channels else None

    def _close(self, flow: Flow) -> None:
        for back in flow.backs.values():
            self._release(back)
        del flow.front.flows[flow.peer]
        flow.channel.counts["flows"] -= 1
        (share := self._shares[flow.share, flow.channel]).remove(flow)
        if not share:
            del self._shares[flow.share, flow.channel]
        if self._log:
            self._log(flow.log_line(self._address(flow.guest, flow.slot, flow.peer)))

    def _release(self, opened: socket.socket) -> None:
        self._loop.remove_reader(opened.fileno())
        opened.close()
        self._room += 1


def _connected(host: str, port: int) -> socket.socket:
    back = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    try:
        back.connect((host, port))
    except OSError:
        back.close()
        raise
    return back
