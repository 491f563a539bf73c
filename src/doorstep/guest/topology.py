"""The topology says what is built on what. It does no I/O."""

from collections import defaultdict
from typing import Dict, List, Sequence, Set

from doorstep.guest.interfaces import Interface

# A master of these kinds passes its members' tagged frames to its own VLANs. A failover device has no kind.
MASTER_KINDS = ("bond", "team", "bridge", "")
# These kinds are built on their parent. A veth also names a parent, but that is its peer.
CHILD_KINDS = ("vlan", "macvlan", "macvtap", "ipvlan", "ipvtap")

# A stack is a NIC, then the bond and the bridge above it. Each of them is a layer.
Stack = List[Interface]


class Topology:
    """`interfaces` are in the tool's own network namespace, and `elsewhere` are in the others."""

    def __init__(self, interfaces: Sequence[Interface], elsewhere: Sequence[Interface] = ()) -> None:
        self.by_name = {each.name: each for each in interfaces}
        # Beside a real NIC, a veth leads to a container and not to the cloud.
        self.nics = [each for each in interfaces if not each.kind] or [x for x in interfaces if x.kind == "veth"]
        self.members: Dict[str, List[Interface]] = defaultdict(list)
        self.children: Dict[str, List[Interface]] = defaultdict(list)
        for each in [*interfaces, *elsewhere]:
            if each.master:
                self.members[each.master].append(each)
            if each.parent and each.kind in CHILD_KINDS:
                self.children[each.parent].append(each)

    def stack(self, bottom: Interface) -> Stack:
        master = self.by_name.get(bottom.master or "")
        return [bottom, *self.stack(master)] if master and master.kind in MASTER_KINDS else [bottom]

    def built_on(self, interface: Interface) -> List[Interface]:
        """Return the interface's master and its children."""
        master = self.by_name.get(interface.master or "")
        return ([master] if master else []) + self.children[interface.name]

    def uplinks(self) -> List[Interface]:
        """Return the interfaces that send a NIC's untagged frames, and so speak for its port."""
        uplinks = []
        for stack in (self.stack(nic) for nic in self.nics if nic.up):
            top = stack[-1]
            if top.filtering:
                native = stack[-2].untagged
                uplinks += [top] if top.untagged & native else []
                uplinks += [each for each in self.children[top.name] if each.vlan in native]
            else:
                uplinks.append(top)
        return list({each.name: each for each in uplinks}.values())

    def subport_addresses(self) -> Set[str]:
        """Return the addresses whose packets leave with a VLAN tag."""
        seen = {each.name for each in self.uplinks()}
        pending = [each for each in self.by_name.values() if each.vlan or each.filtering]
        addresses: Set[str] = set()
        while pending:
            interface = pending.pop()
            if interface.name not in seen:
                seen.add(interface.name)
                addresses.update(cidr.split("/")[0] for cidr in interface.cidrs)
                pending += [] if interface.filtering else self.built_on(interface)
        return addresses
