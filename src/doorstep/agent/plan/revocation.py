"""Find which of the gateway's connections a plan no longer allows."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from doorstep.agent.plan.host import Plan
from doorstep.common.contracts.grants import is_granted, kind_at
from doorstep.common.model.addresses import FIRST_OWN_PORT
from doorstep.common.model.channels import EVERYONE, METADATA_PORT


class Connection(NamedTuple):
    slot: int
    port: int
    peer: str
    peer_port: int
    # This is false in TIME-WAIT, where nothing more is sent.
    is_open: bool


def has_narrowed(before: Plan, after: Plan) -> bool:
    """Say whether a guest may have lost a channel."""
    if not before.table.grants.keys() <= after.table.grants.keys():
        return True
    changed = ((each, now) for key, each in before.ports.items() if (now := after.ports.get(key, each)) is not each)
    return before.services is not after.services or any(a.port.audience != b.port.audience for a, b in changed)


def forbidden(connections: Iterable[Connection], plan: Plan, listeners: Mapping[str, str]) -> list[Connection]:
    """Channels share ports, so `listeners` says which one each PEER:PORT is using now, if any."""
    guests = {slot.number: each.port for each in plan.ports.values() for slot in each.slots}

    def is_allowed(connection: Connection) -> bool:
        if (guest := guests.get(connection.slot)) is None:
            return False
        listener = listeners.get(f"{connection.peer}:{connection.peer_port}")
        kinds = (kind_at(connection.port, audience) for audience in (guest.audience, EVERYONE))
        # The responder itself ends its connections into guests.
        is_own = connection.port >= FIRST_OWN_PORT
        has_port = is_own or connection.port == METADATA_PORT or any(map(plan.grants_map.__contains__, kinds))
        return has_port and (listener is None or is_granted(plan.table.grants, listener, guest))

    return [each for each in connections if each.is_open and not is_allowed(each)]
