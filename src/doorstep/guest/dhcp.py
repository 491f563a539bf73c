"""This DHCP client takes only an address. The system's own would also take Neutron's default and metadata routes."""

import contextlib
import ipaddress
import os
import socket
import struct
import time
from typing import Dict, NamedTuple, Optional, Tuple

DHCP_TRIES = 3
DHCP_COOKIE = b"\x63\x82\x53\x63"
DISCOVER, OFFER, REQUEST, ACK = b"\x01", b"\x02", b"\x03", b"\x05"
NETMASK, REQUESTED_ADDRESS, LEASE_TIME, MESSAGE_TYPE, SERVER, PARAMETERS, END = 1, 50, 51, 53, 54, 55, 255
ETHERTYPE_IPV4 = 0x0800


class Lease(NamedTuple):
    cidr: str
    seconds: int


def dhcp_packet(mac: bytes, transaction: bytes, options: Dict[int, bytes]) -> bytes:
    message = struct.pack("!4B4s20x16s192x4s", 1, 1, 6, 0, transaction, mac, DHCP_COOKIE)
    for code, value in options.items():
        message += bytes([code, len(value)]) + value
    message = (message + bytes([END])).ljust(300, b"\0")
    header = struct.pack("!BxH4xBB6x4s", 0x45, 28 + len(message), 64, socket.IPPROTO_UDP, b"\xff" * 4)
    checksum = struct.pack("!H", -sum(struct.unpack("!10H", header)) % 0xFFFF)
    return header[:10] + checksum + header[12:] + struct.pack("!4H", 68, 67, 8 + len(message), 0) + message


def parse_dhcp_reply(packet: bytes, transaction: bytes) -> Tuple[bytes, Dict[int, bytes]]:
    """Return the reply's address and options. Both are empty if the packet is no reply to `transaction`."""
    if len(packet) < 20 or packet[9] != socket.IPPROTO_UDP:
        return b"", {}
    message = packet[(packet[0] & 15) * 4 + 8 :]
    if (message[:1], message[4:8], message[236:240]) != (b"\x02", transaction, DHCP_COOKIE):
        return b"", {}
    options, at = {}, 240
    while at + 1 < len(message) and message[at] != END:
        if message[at]:
            options[message[at]] = message[at + 2 : at + 2 + message[at + 1]]
            at += 1 + message[at + 1]
        at += 1
    return message[16:20], options


def request_lease(name: str) -> Optional[Lease]:
    transaction = os.urandom(4)

    def exchange(wire: socket.socket, options: Dict[int, bytes], reply: bytes) -> Tuple[bytes, Dict[int, bytes]]:
        options[PARAMETERS] = bytes([NETMASK, LEASE_TIME])
        packet = dhcp_packet(wire.getsockname()[4], transaction, options)
        for _ in range(DHCP_TRIES):
            wire.sendto(packet, (name, ETHERTYPE_IPV4, 0, 0, b"\xff" * 6))
            deadline = time.monotonic() + 1.5
            with contextlib.suppress(socket.timeout):
                while time.monotonic() < deadline:
                    address, answer = parse_dhcp_reply(wire.recv(2048), transaction)
                    if answer.get(MESSAGE_TYPE) == reply:
                        return address, answer
        raise TimeoutError

    try:
        with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as wire:
            wire.bind((name, ETHERTYPE_IPV4))
            wire.settimeout(0.5)
            address, offer = exchange(wire, {MESSAGE_TYPE: DISCOVER}, OFFER)
            request = {MESSAGE_TYPE: REQUEST, REQUESTED_ADDRESS: address, SERVER: offer[SERVER]}
            address, ack = exchange(wire, request, ACK)
        cidr = ipaddress.ip_interface(f"{socket.inet_ntoa(address)}/{socket.inet_ntoa(ack[NETMASK])}")
        return Lease(str(cidr), int.from_bytes(ack[LEASE_TIME], "big"))
    except (OSError, KeyError, ValueError):
        return None
