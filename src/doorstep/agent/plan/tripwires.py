"""Plan what must happen if a guest's MAC passes to another VM before the agent has removed the guest's flows.

To the flows the two VMs look the same. So for each guest the local OVSDB's server keeps a tripwire:
when the guest's interface has gone and another VM's has its MAC, the server itself adds a marker port
to br-doorstep. That guest's flows, and no other's, drop their frames while the marker is there. The agent
removes it, after those flows, when it has caught up.
"""

import zlib
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from msgspec import Struct

from doorstep.common.contracts.devices import BridgePort
from doorstep.common.model.cache import PortCache
from doorstep.common.model.switch import Interface, Switch

# The switch gives a port one of these numbers only when it is asked to.
_MARKERS = range(32768, 65280)


class Tripwire(Struct, frozen=True):
    # This is the guest's Interface row, and the key and value there that say whose it is.
    interface: int
    owner_key: str
    owner: str | None
    # The newcomer has this MAC, has another owner, and is none of these rows.
    mac: str
    twins: tuple[int, ...]
    # On the ovs driver it must have the guest's OpenFlow port number too. If it asks for that, any MAC will do.
    ofport: int | None
    # A port with this number is added.
    marker: int


class Guarded(Struct, frozen=True):
    """A tripwire is planned from this much of a port."""

    port_id: str
    interface: str
    mac: str
    bridge_port: BridgePort | None


def marker_of(port_id: str) -> int:
    """Neutron chooses a port's ID, so no tenant can aim at another's number."""
    return _MARKERS[zlib.crc32(port_id.encode()) % len(_MARKERS)]


def plan_tripwires(
    ports: Iterable[Guarded], switch: Switch, strangers: Container[str | None], cache: PortCache
) -> dict[str, Tripwire]:
    """Return the tripwires by the name of the guest's interface.

    An interface that has the guest's MAC or number already is on another network or bridge, and trips nothing.
    The port of each of `strangers` is not known yet, so it may well be the guest's successor.
    """
    by_mac_or_number: dict[str | int | None, list[int]] = defaultdict(list)
    for name, each in switch.interfaces.items():
        if name not in strangers:
            by_mac_or_number[each.attached_mac].append(each.uuid)
            by_mac_or_number[each.ofport].append(each.uuid)
    wires = {}
    for port in ports:
        if interface := switch.interfaces.get(port.interface):
            shared = port.bridge_port.ofport if port.bridge_port else interface.attached_mac or port.mac
            wires[interface.name] = cache.get(interface.name, _tripwire, port, interface, by_mac_or_number[shared])
    cache.end_pass()
    return wires


def _tripwire(port: Guarded, interface: Interface, alike: Sequence[int]) -> Tripwire:
    return Tripwire(
        interface=interface.uuid,
        owner_key=interface.vm_key if interface.vm_id else "iface-id",
        owner=interface.vm_id or interface.iface_id,
        mac=interface.attached_mac or port.mac,
        twins=tuple(sorted(row for row in alike if row != interface.uuid)),
        ofport=port.bridge_port.ofport if port.bridge_port else None,
        marker=marker_of(port.port_id),
    )
