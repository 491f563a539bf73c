"""Work out whose channels each port has: its own network's, and those of its VM's other NICs in the same project."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from doorstep.agent.snapshot import Port

# This is a network's ID, and the API channels that are open there.
Network = tuple[str, tuple[str, ...]]


class Audience(NamedTuple):
    project_id: str
    # The port's own comes first.
    networks: tuple[Network, ...]
    # The port's own network is another project's.
    is_guest_there: bool


def other_networks(ports: Iterable[Port]) -> dict[str, tuple[Network, ...]]:
    """Return them by port ID. A tenant can name any instance on a port, so only the hypervisor's word counts."""
    nics = defaultdict(list)
    for port in ports:
        if port.vouched and not port.parent_port_id:
            nics[port.project_id, port.instance_id].append(port)
    return {
        port.port_id: tuple(
            sorted({(each.network_id, each.api_channels) for each in own if each.network_id != port.network_id})
        )
        for own in nics.values()
        if len(own) > 1
        for port in own
    }


def digest(networks: Sequence[Network]) -> str:
    names = " ".join(network_id for network_id, _ in networks)
    return names and f",{hashlib.sha256(names.encode()).hexdigest()[:16]}"
