"""What must happen if a guest's MAC passes to another VM before the agent has removed the guest's flows.

To the flows the two VMs look the same. So for each guest the local OVSDB's server holds a tripwire:
when the guest's interface has gone and another VM's has its MAC, the server itself takes the guest's
attachment off br-doorstep. The agent puts it back, with the right flows, when it has caught up.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from doorstep.agent.plan.guests import Guest
from doorstep.common.changes import Follower, Ties, patched
from doorstep.common.model.ports import BridgePort
from doorstep.common.model.switch import VM_KEYS, Interface, Switch

MAC_KEY = "attached-mac"


@dataclass(frozen=True, slots=True)
class Tripwire:
    # The guest's Interface row, and the keys there that say whose it is.
    interface: int
    owner: Mapping[str, str]
    # The newcomer has this MAC, none of these keys, and is none of these rows.
    mac: str
    same_owner: Mapping[str, str]
    twins: tuple[int, ...]
    # On the ovs driver it must have the guest's OpenFlow port number too.
    ofport: int | None
    # The Port row to remove.
    attachment: int


class TripwirePlanner:
    """A pure function of its arguments. It is an object only to reuse the work for what is unchanged."""

    def __init__(self) -> None:
        self._guests = Follower[Guest]()
        self._interfaces, self._own_interfaces = Follower[Interface](), Follower[Interface]()
        self._macs = Ties()
        self._wires: Mapping[str, Tripwire] = {}

    def plan(self, guests: Mapping[str, Guest], switch: Switch) -> Mapping[str, Tripwire]:
        """Both mappings are by the name of the guest's interface."""
        changed = set[str]().union(*self._guests.changes(guests), *self._interfaces.changes(switch.interfaces))
        if attachments := set[str]().union(*self._own_interfaces.changes(switch.own_interfaces)):
            changed.update(name for name, guest in guests.items() if guest.attachment.inner in attachments)
        names = self._macs.retie({name: [guests[name].port.mac] if name in guests else [] for name in changed})
        plugged = [
            (guests[name], switch.interfaces[name]) for name in names if name in guests and name in switch.interfaces
        ]
        rows_by_mac: dict[str, list[int]] = {}
        for guest, interface in plugged:
            rows_by_mac.setdefault(guest.port.mac, []).append(interface.uuid)
        fresh = {
            interface.name: _wire(guest, interface, rows_by_mac[guest.port.mac], attachment)
            for guest, interface in plugged
            if (attachment := switch.own_interfaces.get(guest.attachment.inner))
        }
        self._wires = patched(self._wires, names, fresh)
        return self._wires


def _wire(guest: Guest, interface: Interface, rows_with_its_mac: list[int], attachment: Interface) -> Tripwire:
    ids, way_in = interface.external_ids, guest.port.way_in
    if interface.vm_id:
        same_owner = dict.fromkeys(VM_KEYS, interface.vm_id)
    else:
        same_owner = {"iface-id": interface.iface_id} if interface.iface_id else {}
    return Tripwire(
        interface=interface.uuid,
        owner={key: value for key, value in same_owner.items() if ids.get(key) == value},
        mac=ids.get(MAC_KEY, guest.port.mac),
        same_owner=same_owner,
        # Guests of other networks may rightly have the same MAC.
        twins=tuple(row for row in rows_with_its_mac if row != interface.uuid),
        ofport=way_in.ofport if isinstance(way_in, BridgePort) else None,
        attachment=attachment.port_uuid,
    )
