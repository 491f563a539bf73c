"""Which slot stands in for which guest address.

A claim is a hash of an address and its whole identity, so a port that moves to another instance
gets another slot. The cookie of each flow holds its claim and slot: the switch is the only store
of slots, and it cannot disagree with itself.
"""

import hashlib
from collections.abc import Container, Iterable, Mapping

from doorstep.common.model.addresses import LINK_LOCAL, SLOT_COUNT
from doorstep.common.model.ports import Port

# The top byte of a cookie is the version of its layout.
_COOKIE_V1 = 0xD1
_CLAIM_BYTES = 5


def claims_of(port: Port) -> tuple[tuple[str, int], ...]:
    """(address, claim) for the link-local addresses, then for each fixed address."""
    identity = f"{port.port_id} {port.instance_id} {port.project_id} {port.network_id} {port.mac}"
    return tuple(
        (address, int.from_bytes(hashlib.sha256(f"{identity} {address}".encode()).digest()[:_CLAIM_BYTES]))
        for address in (LINK_LOCAL, *port.addresses)
    )


def assign(claims: Iterable[int], held: Mapping[int, int], reserved: Container[int]) -> dict[int, int]:
    """Keep the slots that are held, and give new claims slots that nobody has just left.

    A claim is left out if the pool is full.
    """
    slots = {claim: held.get(claim, 0) for claim in claims}
    new = [claim for claim, slot in slots.items() if not slot]
    taken = set(held.values()) if new else set()
    full = False
    for claim in new:
        candidates = ((claim + step) % SLOT_COUNT + 1 for step in range(0 if full else SLOT_COUNT))
        slot = next((slot for slot in candidates if slot not in taken and slot not in reserved), None)
        if slot is None:
            full = True
            del slots[claim]
        else:
            slots[claim] = slot
            taken.add(slot)
    return slots


def cookie(claim: int, slot: int) -> int:
    return _COOKIE_V1 << 56 | claim << 16 | slot


def from_cookies(cookies: Iterable[int]) -> dict[int, int]:
    return {value >> 16 & (1 << 8 * _CLAIM_BYTES) - 1: value & 0xFFFF for value in cookies if value >> 56 == _COOKIE_V1}
