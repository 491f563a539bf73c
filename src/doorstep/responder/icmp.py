"""Bring a guest's ICMP errors to the sockets that they are about.

The flows translate an error's own source, but not the packet that it quotes, which names the guest's address and not
its slot. So the gateway's kernel finds no socket for it. This translates the quote, and sends the error in again.
"""

import contextlib
import socket
import struct
from ipaddress import ip_address
from typing import NamedTuple

from doorstep.common.contracts.table import GuestEntry
from doorstep.common.model import addresses
from doorstep.responder.allowances import Allowances
from doorstep.responder.table import LiveTable

# A VM may send this many errors a second, and can save up this many.
_SHARE = 100, 100
_BATCH = 64
_ICMP_FILTER, _SOL_RAW = 1, 255


class _Family(NamedTuple):
    protocol: int
    # These kinds of error quote a packet, whose destination is at this place in the message.
    kinds: tuple[int, ...]
    destination: slice
    next_hop: str


_FAMILIES = {
    socket.AF_INET: _Family(socket.IPPROTO_ICMP, (3, 11), slice(24, 28), addresses.NEXT_HOP_V4),
    socket.AF_INET6: _Family(socket.IPPROTO_ICMPV6, (1, 2, 3), slice(32, 48), addresses.NEXT_HOP_V6),
}


def open_socket(family: socket.AddressFamily) -> socket.socket:
    """This takes root. The socket gets errors alone, so that pings cost the responder nothing."""
    protocol, kinds, *_ = _FAMILIES[family]
    raw = socket.socket(family, socket.SOCK_RAW, protocol)
    blocked = struct.pack("I", 0xFFFFFFFF - sum(1 << kind for kind in kinds))
    if family == socket.AF_INET:
        raw.setsockopt(_SOL_RAW, _ICMP_FILTER, blocked)
    else:
        raw.setsockopt(protocol, _ICMP_FILTER, blocked + b"\xff" * 28)
    raw.setblocking(False)
    return raw


def translated(message: bytes, source: str, guest: GuestEntry, quoted_source: str = "") -> bytes | None:
    """Return the error with a slot of the sender's in its quote, or None if it is not about the sender's own packet."""
    is_ipv4 = addresses.is_ipv4(source)
    place = _FAMILIES[socket.AF_INET if is_ipv4 else socket.AF_INET6].destination
    if len(message) < place.stop:
        return None
    quoted, slots = ip_address(message[place]), {address: slot for slot, address in guest.slots}
    is_any_link_local = str(quoted) not in slots and not is_ipv4 and quoted.is_link_local
    if (slot := slots.get(addresses.LINK_LOCAL if is_any_link_local else str(quoted))) is None:
        return None
    if addresses.is_alias(source):
        stand_in = ip_address(addresses.alias_of(slot, str(quoted))) + ip_address(source).packed[-1]
    elif is_ipv4:
        stand_in = ip_address(addresses.slot_v4(slot))
    else:
        stand_in = ip_address(addresses.slot_v6(slot)) + (int(quoted) % 2**64 if is_any_link_local else 1)
    message = message[:2] + b"\0\0" + message[4 : place.start] + stand_in.packed + message[place.stop :]
    if quoted_source:
        message = message[: place.start - 4] + socket.inet_aton(quoted_source) + message[place.start :]
    # The kernel fills in the checksum only for IPv6.
    checksum = -int.from_bytes(message + b"\0" * (len(message) % 2)) % 0xFFFF if is_ipv4 else 0
    return message[:2] + checksum.to_bytes(2) + message[4:]


class Errors:
    def __init__(self, known: LiveTable) -> None:
        self._table, self._shares = known, Allowances(*_SHARE)

    def pass_on(self, raw: socket.socket) -> None:
        with contextlib.suppress(OSError):
            for _ in range(_BATCH):
                packet, (source, *rest) = raw.recvfrom(2048)
                key = self._table.slots.get(addresses.slot_of(source) or 0, ("",))[0]
                if (guest := self._table.guests.get(key)) and self._shares.take(guest.share):
                    message = packet[4 * (packet[0] & 15) :] if raw.family == socket.AF_INET else packet
                    # The quote does not show at which of the gateway's addresses a forwarded connection ends.
                    for own in ("", *(addresses.FORWARDED_V4 if raw.family == socket.AF_INET else ())):
                        if error := translated(message, source.partition("%")[0], guest, own):
                            raw.sendto(error, (_FAMILIES[raw.family].next_hop, *rest))
