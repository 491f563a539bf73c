"""Every limit counts by VM. A VM's NICs and subports all have the key of one share."""

import hashlib
from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence

from msgspec.structs import replace

from doorstep.agent.snapshot import Port, Skipped

# This is a quarter of the host's, and enough for 4,094 subports with two addresses each.
SLOTS_PER_VM = 16384
OVER_SHARE = f"its VM's other ports have the {SLOTS_PER_VM} slots that one VM may have"


def over_their_share(claims: Sequence[tuple[Port, Collection[int]]], assigned: Container[int]) -> set[str]:
    """Return the ports that get no slots. Each claim is a port and the owners that it wants slots for.

    A NIC goes before a subport, and then a port that is served before one that is new.
    """
    wanted: Counter[str] = Counter()
    for port, owners in claims:
        wanted[port.share] += len(owners)
    ranked = sorted(
        (port.parent_port_id is not None, next(iter(owners)) not in assigned, port.port_id, port.share, len(owners))
        for port, owners in claims
        if wanted[port.share] > SLOTS_PER_VM
    )
    used: Counter[str] = Counter()
    refused = set()
    for _, _, port_id, share, count in ranked:
        if used[share] + count > SLOTS_PER_VM:
            refused.add(port_id)
        else:
            used[share] += count
    return refused


def holder_of(port: Port, known: Mapping[str, Port | Skipped]) -> str:
    """A tenant can put any device_id on a port, so an unconfirmed one groups ports only within their project."""
    found = known.get(port.parent_port_id) if port.parent_port_id else port
    nic = found.as_parent if isinstance(found, Skipped) else found
    if nic is None or not nic.instance_id:
        return f"port {port.parent_port_id or port.port_id}"
    return f"vm {nic.instance_id}" if nic.vouched else f"claim {nic.project_id} {nic.instance_id}"


def with_share(port: Port, holder: str) -> Port:
    return replace(port, share=hashlib.sha256(holder.encode()).hexdigest()[:16])
