"""Write the PROXY protocol v2 header that precedes each datagram, in the form HAProxy sends for TCP."""

import socket
import struct

from doorstep.common.model.addresses import METADATA_V4, METADATA_V6

_SIGNATURE = b"\r\n\r\n\x00\r\nQUIT\n"
_VERSION_2_PROXY = 0x21
_UDP_OVER_IPV4, _UDP_OVER_IPV6 = 0x12, 0x22
_UNIQUE_ID = 0x05


def proxy_header(guest_address: str, guest_port: int, channel_port: int, identity: str) -> bytes:
    if ":" in guest_address:
        kind, family, destination = _UDP_OVER_IPV6, socket.AF_INET6, METADATA_V6
    else:
        kind, family, destination = _UDP_OVER_IPV4, socket.AF_INET, METADATA_V4
    rest = socket.inet_pton(family, guest_address) + socket.inet_pton(family, destination)
    rest += struct.pack("!HHBH", guest_port, channel_port, _UNIQUE_ID, len(identity)) + identity.encode()
    return _SIGNATURE + struct.pack("!BBH", _VERSION_2_PROXY, kind, len(rest)) + rest
