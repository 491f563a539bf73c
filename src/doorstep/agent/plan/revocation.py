"""Find which of the gateway's connections a plan no longer allows."""

from collections.abc import Iterable
from typing import NamedTuple

from doorstep.agent.plan.host import Plan
from doorstep.common.contracts.grants import is_granted


class Connection(NamedTuple):
    slot: int
    port: int
    peer: str
    peer_port: int
    # This is false in TIME-WAIT, where nothing more is sent.
    is_open: bool


def forbidden(connections: Iterable[Connection], plan: Plan) -> list[Connection]:
    guests = {slot.number: each.port for each in plan.ports.values() for slot in each.slots}
    listeners = _by_tcp_port(plan)

    def is_allowed(connection: Connection) -> bool:
        guest, listener = guests.get(connection.slot), listeners.get(connection.port, "")
        return guest is not None and (connection.port == 80 or is_granted(plan.table.grants, listener, guest))

    return [each for each in connections if each.is_open and not is_allowed(each)]


def reassigned_ports(before: Plan, after: Plan) -> set[int]:
    """Return the TCP ports that have passed from one channel to another."""
    old, new = _by_tcp_port(before), _by_tcp_port(after)
    return {port for port in old.keys() & new.keys() if old[port] != new[port]}


def _by_tcp_port(plan: Plan) -> dict[int, str]:
    return {each.port: listener for listener, each in plan.table.channels.items() if each.protocol != "udp"}
