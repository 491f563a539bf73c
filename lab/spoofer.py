"""A guest without port security that writes its own frames, and hears all that its port is sent."""

import contextlib
import ipaddress
import itertools
import socket
import struct

from lab.guest import METADATA
from lab.system import inside
from lab.traffic import META_DATA

_ALL_PROTOCOLS, _IPV4, _IPV6, _VLAN = 0x0003, 0x0800, 0x86DD, 0x8100
_SYN, _PUSH_ACK = 0x02, 0x18
_SET_RECEIVE_BUFFER = 33
_ports = itertools.cycle(range(2000, 30000))


class Spoofer:
    def __init__(self, guest, vlan=None):
        self._tag = struct.pack("!HH", _VLAN, vlan) if vlan else b""
        with inside(guest.namespace):
            self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS))
        # A frame that did not fit would pass for one that never came.
        self._socket.setsockopt(socket.SOL_SOCKET, _SET_RECEIVE_BUFFER, 2**25)
        self._socket.bind(("eth0", 0))
        self._answered = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()

    def try_handshakes(self, mac, next_hop_mac, address, count):
        """Begin connections to port 80, and follow each with a request that guesses at the answer."""
        request = f"GET {META_DATA} HTTP/1.0\r\n\r\n".encode()
        for port in itertools.islice(_ports, count):
            for sequence, flags, data in ((0, _SYN, b""), (1, _PUSH_ACK, request)):
                header = struct.pack("!HHIIBBHHH", port, 80, sequence, sequence, 5 << 4, flags, 65535, 0, 0)
                self._send(mac, next_hop_mac, address, socket.IPPROTO_TCP, header + data, checksum_at=16)

    def send_datagrams(self, mac, next_hop_mac, address, to_port, count):
        for port in itertools.islice(_ports, count):
            datagram = struct.pack("!HHHH", port, to_port, 14, 0) + b"forged"
            self._send(mac, next_hop_mac, address, socket.IPPROTO_UDP, datagram, checksum_at=6)

    def addresses_answered(self):
        """Return the destination of every TCP segment from a metadata address that has come so far."""
        with contextlib.suppress(BlockingIOError):
            while frame := self._socket.recv(65535, socket.MSG_DONTWAIT):
                kind, packet = int.from_bytes(frame[12:14]), frame[14:]
                if kind == _IPV4 and packet[9] == socket.IPPROTO_TCP:
                    self._note(packet[12:16], packet[16:20])
                elif kind == _IPV6 and packet[6] == socket.IPPROTO_TCP:
                    self._note(packet[8:24], packet[24:40])
        return self._answered

    def _note(self, source, destination):
        if str(ipaddress.ip_address(source)) in METADATA.values():
            self._answered.add(str(ipaddress.ip_address(destination)))

    def _send(self, mac, next_hop_mac, address, protocol, segment, checksum_at):
        source = ipaddress.ip_address(address)
        ends = source.packed + ipaddress.ip_address(METADATA[source.version]).packed
        checksum = _checksum(ends + struct.pack("!HH", protocol, len(segment)) + segment)
        segment = segment[:checksum_at] + checksum + segment[checksum_at + 2 :]
        if source.version == 4:
            start = struct.pack("!BBHIBB", 0x45, 0, 20 + len(segment), 0, 64, protocol)
            kind, header = _IPV4, start + _checksum(start + ends) + ends
        else:
            kind, header = _IPV6, struct.pack("!IHBB", 6 << 28, len(segment), protocol, 64) + ends
        macs = bytes.fromhex((next_hop_mac + mac).replace(":", ""))
        self._socket.send(macs + self._tag + kind.to_bytes(2) + header + segment)


def _checksum(data):
    total = int.from_bytes(data + b"\0" * (len(data) % 2)) % 0xFFFF
    return (0xFFFF - total).to_bytes(2)
