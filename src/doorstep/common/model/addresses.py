"""Define the metadata addresses, and the host-local addresses that stand in for guests.

A slot is a number. Its IPv4 address is 240.0.0.0 plus that number. Its IPv6 block is
fe80:1:1:SLOT::/64, where a link-local guest keeps its interface ID, so that any link-local
address works with no state.

A slot also has an alias for each NIC of its VM: 241.SLOT.NIC, where the slot takes two bytes, or
fe80:1:2:SLOT::NIC. A reply to an alias finds the NIC that the request came by, with no state.
"""

from collections.abc import Sequence
from ipaddress import IPv6Address

METADATA_V4 = "169.254.169.254"
METADATA_V6 = "fe80::a9fe:a9fe"

POOL_V4 = "240.0.0.0/16"
POOL_V6 = "fe80:1:1::/48"
ALIASES_V4 = "241.0.0.0/8"
ALIASES_V6 = "fe80:1:2::/48"
NEXT_HOP_V4 = "240.0.255.254"
NEXT_HOP_V6 = "fe80::1"
# A request for metadata that a guest has forwarded once, twice or three times reaches the gateway at these addresses.
FORWARDED_V4 = ("240.0.255.1", "240.0.255.2", "240.0.255.3")
# A connection that is to be refused reaches the gateway at one of these.
REFUSING_V4, REFUSING_V6 = "240.1.0.0/16", "fe80:1:3::/112"
# The gateway's own connections into guests come from this port and those above it.
FIRST_OWN_PORT = 49152
SLOT_COUNT = 65000
# The MTU of the pool's route. A guest with another gets routes of its own.
USUAL_MTU = 1500
MOST_NICS = 254
# An alias may lead to any of a VM's networks, so its route has the least MTU that IPv6 allows.
ALIAS_MTU = 1280

GATEWAY_MAC = "0a:a9:fe:a9:fe:01"
# What the gateway takes for the sender of every guest's frame.
POOL_MAC = "0a:a9:fe:a9:fe:02"

# This stands for whichever link-local address a guest sends from.
LINK_LOCAL = "link-local"

_BLOCK, _ALIAS_BLOCK = "fe80:1:1:", "fe80:1:2:"


def is_ipv4(address: str) -> bool:
    """A dot does not tell, since Python 3.13 writes some IPv6 addresses as ::ffff:10.0.0.5."""
    return "." in address and ":" not in address


def slot_v4(slot: int) -> str:
    return f"240.0.{slot >> 8}.{slot & 255}"


def slot_v6(slot: int, interface_id: str = "") -> str:
    return f"{_BLOCK}{slot:x}::{interface_id}"


def slot_prefix(slot: int, guest_address: str) -> str:
    return slot_v4(slot) if is_ipv4(guest_address) else f"{slot_v6(slot)}/64"


def alias_of(slot: int, guest_address: str) -> str:
    """Return the alias with 0 in place of the NIC's number."""
    return f"241.{slot >> 8}.{slot & 255}.0" if is_ipv4(guest_address) else f"{_ALIAS_BLOCK}{slot:x}::"


def alias_prefix(slot: int, guest_address: str) -> str:
    return f"{alias_of(slot, guest_address)}/{24 if is_ipv4(guest_address) else 64}"


def link_local_of(mac: str) -> str:
    """Return the link-local address that follows from a MAC by modified EUI-64."""
    octets = bytes.fromhex(mac.replace(":", ""))
    interface_id = bytes([octets[0] ^ 2]) + octets[1:3] + b"\xff\xfe" + octets[3:]
    return str(IPv6Address("fe80::") + int.from_bytes(interface_id))


def slot_to_dial(slots: Sequence[tuple[int, str]], link_local: str) -> str:
    """Return the address at which the gateway reaches a guest: its first IPv4 one, or else its link-local one."""
    slot, address = min(slots, key=lambda each: (not is_ipv4(each[1]), each[1] != LINK_LOCAL))
    if address == LINK_LOCAL:
        return str(IPv6Address(slot_v6(slot)) + int(IPv6Address(link_local)) % 2**64)
    return slot_v4(slot) if is_ipv4(address) else slot_v6(slot, "1")


def is_alias(peer: str) -> bool:
    return peer.startswith(("241.", _ALIAS_BLOCK))


def slot_of(peer: str) -> int | None:
    """The slot of an address or an alias, as the gateway's kernel prints it."""
    if peer.startswith("240.0."):
        high, low = peer.split(".")[2:]
        return int(high) << 8 | int(low)
    if peer.startswith("241."):
        high, low = peer.split(".")[1:3]
        return int(high) << 8 | int(low)
    if peer.startswith((_BLOCK, _ALIAS_BLOCK)):
        return int(peer.split(":")[3] or "0", 16)
    return None
