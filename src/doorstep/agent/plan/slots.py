"""Decide which slot stands for which guest address.

A slot's owner is a hash of an address and its port's whole identity, so a port that moves to another
instance gets another slot. The cookie of each flow holds its owner and slot. The switch is thus the
only store of slots, and it cannot disagree with itself.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from msgspec import Struct

from doorstep.agent.snapshot import Port
from doorstep.common.model.addresses import LINK_LOCAL, SLOT_COUNT, link_local_of

# The top byte of a cookie is the version of its layout.
_COOKIE_V1 = 0xD1
_OWNER_BYTES = 5


class Slot(NamedTuple):
    address: str
    owner: int
    number: int

    @property
    def cookie(self) -> int:
        return _cookie(self.owner, self.number)


class SlotPool(Struct, frozen=True):
    """A slot gets no new owner until the last connection of its old one has gone."""

    # Each owner maps to its slot's number.
    assigned: Mapping[int, int]
    # These slots have lost their owner, and may still have connections.
    draining: frozenset[int] = frozenset()

    @classmethod
    def recovered(cls, cookies: Iterable[int], connected: Set[int]) -> "SlotPool":
        """Rebuild the pool from the switch's cookies and the slots that have connections."""
        ours = (cookie for cookie in cookies if cookie >> 56 == _COOKIE_V1)
        assigned = {cookie >> 16 & (1 << 8 * _OWNER_BYTES) - 1: cookie & 0xFFFF for cookie in ours}
        return cls(assigned, frozenset(connected).difference(assigned.values()))

    def given_to(self, owners: Set[int]) -> "SlotPool":
        """Keep these owners' slots, give the new owners free ones, and start draining the rest.

        An owner is left out if no slot is free.
        """
        assigned = dict(self.assigned)
        draining = self.draining.union(map(assigned.pop, assigned.keys() - owners))
        new = sorted(owners - assigned.keys())
        taken = {*assigned.values(), *draining} if new else set()
        for owner in new[: SLOT_COUNT - len(taken)]:
            number = owner % SLOT_COUNT + 1
            while number in taken:
                number = number % SLOT_COUNT + 1
            assigned[owner] = number
            taken.add(number)
        return SlotPool(assigned, draining)

    def drained(self, connected: Set[int]) -> "SlotPool":
        """Free the draining slots that have no connection left."""
        return SlotPool(self.assigned, self.draining & connected)

    def cookies_lost_in(self, later: "SlotPool") -> set[int]:
        return {_cookie(owner, self.assigned[owner]) for owner in self.assigned.keys() - later.assigned.keys()}


def owners_of(port: Port) -> dict[str, int]:
    """Return the owner for the port's link-local addresses, and then for each fixed address."""
    identity = f"{port.port_id} {port.instance_id} {port.project_id} {port.network_id} {port.mac}"
    return {
        address: int.from_bytes(hashlib.sha256(f"{identity} {address}".encode()).digest()[:_OWNER_BYTES])
        for address in (LINK_LOCAL, *port.addresses)
    }


def sources_of(port: Port, slots: Sequence[Slot]) -> dict[str, Slot]:
    """Return the slots by the addresses that name the port without its MAC. Only one link-local address does."""
    return {link_local_of(port.mac) if slot.address == LINK_LOCAL else slot.address: slot for slot in slots}


def _cookie(owner: int, number: int) -> int:
    return _COOKIE_V1 << 56 | owner << 16 | number
