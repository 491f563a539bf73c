"""What must happen if a guest's MAC passes to another VM before the agent has removed the guest's flows.

To the flows the two VMs look the same. So for each guest the local OVSDB's server keeps a tripwire:
when the guest's interface has gone and another VM's has its MAC, the server itself takes the guest's
attachment off br-doorstep. The agent puts it back, with the right flows, when it has caught up.
"""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from doorstep.agent.plan.ports import PortPlan
from doorstep.common.contracts.devices import BridgePort
from doorstep.common.model.switch import Switch


class Tripwire(Struct, frozen=True):
    # This is the guest's Interface row, and the key and value there that say whose it is.
    interface: int
    owner_key: str
    owner: str | None
    # The newcomer has this MAC, has another owner, and is none of these rows.
    mac: str
    twins: tuple[int, ...]
    # On the ovs driver it must have the guest's OpenFlow port number too.
    ofport: int | None
    # This Port row is removed.
    attachment: int


def plan_tripwires(ports: Iterable[PortPlan], switch: Switch) -> dict[str, Tripwire]:
    """Return the tripwires by the name of the guest's interface."""
    plugged = [(each, found) for each in ports if (found := switch.interfaces.get(each.port.interface or ""))]
    # Guests of other networks may rightly have the same MAC.
    rows_by_mac = defaultdict(list)
    for each, interface in plugged:
        rows_by_mac[each.port.mac].append(interface.uuid)
    wires = {}
    for each, interface in plugged:
        port, rows = each.port, rows_by_mac[each.port.mac]
        if attachment := switch.own_interfaces.get(each.attachment.inner):
            wires[interface.name] = Tripwire(
                interface=interface.uuid,
                owner_key=interface.vm_key if interface.vm_id else "iface-id",
                owner=interface.vm_id or interface.iface_id,
                mac=interface.attached_mac or port.mac,
                twins=tuple(sorted(set(rows) - {interface.uuid})) if len(rows) > 1 else (),
                ofport=port.ingress.ofport if isinstance(port.ingress, BridgePort) else None,
                attachment=attachment.port_uuid,
            )
    return wires
