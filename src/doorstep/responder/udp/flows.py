"""Keep the UDP flows, each VM's share of them, and the count of what each project has used."""

import socket
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import Any

from doorstep.common.contracts.table import ChannelEntry, GuestEntry, Usage
from doorstep.common.model.channels import DNS_PORT, NTP_PORT
from doorstep.responder.udp.backends import Backend, Pool


class Channel:
    def __init__(self, listener: str, entry: ChannelEntry) -> None:
        self.listener, self.entry = listener, entry
        self.pool = Pool()
        # A lone VM whose backend is dead from the start would otherwise never learn that there are replies.
        self.pool.has_replies = entry.port in (DNS_PORT, NTP_PORT)
        self.counts: Counter[str] = Counter()
        # These are flows, bytes from guests and bytes to guests, by project.
        self.used: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0])

    def usage(self) -> dict[str, Usage]:
        return {f"{project_id}/{self.listener}": Usage(*counts) for project_id, counts in self.used.items()}


@dataclass(eq=False, slots=True)
class Front:
    """Guests reach this socket, which all the channels on its port share."""

    socket: socket.socket
    port: int
    flows: dict[Any, "Flow"] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Flow:
    channel: Channel
    guest_key: str
    guest: GuestEntry
    share: str
    slot: int
    peer: Any
    front: Front
    header: bytes
    backend: Backend
    opened_at: float
    used_at: float
    # A flow that has moved keeps its earlier sockets, since a late answer may still come.
    backs: dict[Backend, socket.socket] = field(default_factory=dict)
    # The guest last sent a datagram at this time, by the lease's clock.
    heard_at: float = 0.0
    # This is sent again to another backend if this one refuses it.
    unanswered: bytes | None = None
    bytes_in: int = 0
    bytes_out: int = 0

    def log_line(self, address: str) -> bytes:
        """Its fields are those of a TCP connection's line."""
        guest, ms = self.guest, int(1000 * (self.used_at - self.opened_at))
        who = f"instance={guest.instance_id or '-'} project={guest.project_id} port={guest.port_id} address={address}"
        what = f"ms={ms} bytes={self.bytes_out} received={self.bytes_in} end=udp"
        return f"service={self.channel.entry.name} {who} {what}".encode()


class Share:
    """These are one VM's flows on one channel, the idlest first."""

    def __init__(self) -> None:
        self._answered: OrderedDict[Flow, None] = OrderedDict()
        self._waiting: OrderedDict[Flow, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._answered) + len(self._waiting)

    def touch(self, flow: Flow) -> None:
        self.remove(flow)
        (self._answered if flow.unanswered is None else self._waiting)[flow] = None

    def remove(self, flow: Flow) -> None:
        self._answered.pop(flow, None)
        self._waiting.pop(flow, None)

    def idlest(self) -> Flow:
        """One that still waits for its answer goes last."""
        return next(iter(self._answered or self._waiting))
