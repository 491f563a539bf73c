"""Which of the gateway's connections a plan no longer allows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from doorstep.agent.plan.channels import Listener
from doorstep.agent.plan.guests import Guest


class Connection(NamedTuple):
    slot: int
    port: int
    peer: str
    peer_port: int
    # Not yet in TIME-WAIT, where nothing more is sent.
    is_open: bool


def forbidden(
    connections: Iterable[Connection], guests: Iterable[Guest], listeners: Sequence[Listener]
) -> list[Connection]:
    owners = {lease.slot: guest.port for guest in guests for lease in guest.leases}
    by_port = _by_tcp_port(listeners)

    def is_allowed(connection: Connection) -> bool:
        owner, listener = owners.get(connection.slot), by_port.get(connection.port)
        return owner is not None and (connection.port == 80 or (listener is not None and listener.is_open_to(owner)))

    return [each for each in connections if each.is_open and not is_allowed(each)]


def retired_ports(before: Sequence[Listener], after: Sequence[Listener]) -> set[int]:
    """The ports that have passed from one channel to another."""
    if before is after:
        return set()
    old, new = _by_tcp_port(before), _by_tcp_port(after)
    return {port for port in old.keys() & new.keys() if old[port].name != new[port].name}


def _by_tcp_port(listeners: Sequence[Listener]) -> dict[int, Listener]:
    return {each.channel.port: each for each in listeners if each.channel.transport == "tcp"}
