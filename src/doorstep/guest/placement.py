"""Placement decides, without I/O, which interface serves each subport and whether this tool may touch it.

The kernel gives a tagged frame to the lowest VLAN interface that has its ID. A VLAN on a NIC therefore
cuts off whatever uses that ID on the bond, bridge or macvlan above the NIC.
"""

import re
import zlib
from collections import Counter, defaultdict
from typing import Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

from doorstep.guest.documents import Subport, Trunk
from doorstep.guest.interfaces import Interface
from doorstep.guest.system import Failure
from doorstep.guest.topology import Stack, Topology

MAX_NAME_LENGTH = 15


class Vlan(NamedTuple):
    """This is the VLAN interface that a subport has, or is to get."""

    name: str
    parent: Interface
    trunk: Trunk
    subport: Subport
    existing: Optional[Interface]
    # If there is a reason, the tool neither makes nor corrects the interface.
    left_because: str = ""


class Placement(NamedTuple):
    vlans: List[Vlan]
    # These VLAN interfaces certainly serve no subport, whoever made them.
    unwanted: List[Interface]
    problems: List[str]

    def notes(self) -> List[str]:
        """Return a line for each subport that is left alone, and for each VLAN that is adopted."""
        notes = []
        for vlan in self.vlans:
            subject = f"subport {vlan.subport.port_id} (VLAN {vlan.subport.vlan})"
            if vlan.left_because:
                notes.append(f"{subject} left alone: {vlan.left_because}")
            elif vlan.existing and not vlan.existing.made_for:
                notes.append(f"{subject} adopts {vlan.name}, which this tool did not make and will not delete")
        return notes


def is_plain_name(name: str) -> bool:
    """Tell whether `ip -batch` and systemd read the name as text. Linux also allows quotes and '#'."""
    return re.fullmatch(r"[A-Za-z0-9_.+-]+", name) is not None


def vlan_name(parent: str, vlan: int, taken: Set[str]) -> str:
    """Return the name that cloud-init would give the VLAN, unless that is too long or taken."""
    name, attempt = f"{parent}.{vlan}", 0
    while len(name) > MAX_NAME_LENGTH or name in taken:
        name = f"{parent[:6]}{zlib.crc32(parent.encode(), attempt) & 0xFFFF:04x}.{vlan}"
        attempt += 1
    return name


def vlan_range(word: str) -> Optional[range]:
    """Return the VLAN IDs of a word such as 100 or 100-199, or None for any other word."""
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", word)
    return range(int(match.group(1)), int(match.group(2) or match.group(1)) + 1) if match else None


def is_excluded(trunk: Trunk, subport: Subport, exclusions: Sequence[str]) -> bool:
    identifiers = trunk.port_id, subport.port_id, subport.network_id
    return any(word in identifiers or subport.vlan in (vlan_range(word) or ()) for word in exclusions)


def find_stack(trunk: Trunk, trunks: Sequence[Trunk], topology: Topology, chosen: Dict[str, str]) -> Stack:
    """Return the stack of the trunk's NIC. If bonded NICs cannot be told apart, it starts with all of them."""
    advice = f"name it with --parent {trunk.port_id}=INTERFACE"
    stacks = [topology.stack(nic) for nic in topology.nics if trunk.mac and trunk.mac in (nic.mac, nic.permanent_mac)]
    if trunk.port_id in chosen:
        named = topology.by_name.get(chosen[trunk.port_id])
        if not named:
            raise Failure(f"--parent names {chosen[trunk.port_id]}, which is not an Ethernet interface here")
        return next((stack for stack in stacks if named in stack), topology.stack(named))
    stacks = [stack for stack in stacks if stack[0].name not in chosen.values()]
    if not stacks:
        raise Failure(f"no NIC has its MAC {trunk.mac}; if the MAC was changed, {advice}")
    # A bond gives its members one MAC, and they count as one NIC.
    if len({[layer.name for layer in stack if layer.kind != "bridge"][-1] for stack in stacks}) > 1:
        raise Failure(f"{' and '.join(stack[0].name for stack in stacks)} share its MAC {trunk.mac}; {advice}")
    if sum(other.mac == trunk.mac and other.port_id not in chosen for other in trunks) > len(stacks):
        raise Failure(f"another trunk's parent also has the MAC {trunk.mac}; {advice}")
    stacks = [stack for stack in stacks if stack[0].permanent_mac in (None, trunk.mac)] or stacks
    *others, longest = sorted(stacks, key=len)
    top = longest[-1]
    takers = [top.master] if top.master else [x.name for y in longest for x in topology.children[y.name] if x.passthru]
    if takers:
        raise Failure(
            f"{takers[0]} takes the frames of {top.name}, and may be using its VLANs; say where they belong"
            f" with --parent {trunk.port_id}=INTERFACE, or use --exclude {trunk.port_id}"
        )
    return [stack[0] for stack in others if stack[0] not in longest] + longest


class VlanPath(NamedTuple):
    """The frames of one VLAN ID take this path up a stack."""

    # A VLAN interface on any of these layers would get the frames.
    layers: Stack
    # This tool may have its VLAN on these layers, and makes a new one on the last.
    free: Stack
    # If no layer is free, this says why.
    obstacle: str = ""


def find_vlan_path(stack: Stack, vlan: Optional[int], topology: Topology) -> VlanPath:
    """Return the path. The tool never edits a bridge's filter, so it builds below a bridge that would drop the ID."""
    bridge, below = stack[-1], stack[:-1]
    if not (bridge.filtering and below):
        return VlanPath(stack, stack)
    if vlan not in below[-1].tagged:
        return VlanPath(below, below)
    users = [
        x.name for x in topology.members[bridge.name] if x not in below and (vlan in x.tagged or vlan in x.untagged)
    ]
    if vlan in bridge.tagged:
        return VlanPath(stack, [bridge] if users else stack)
    if vlan in bridge.untagged:
        return VlanPath(stack, [], f"{bridge.name} itself is on that VLAN")
    return VlanPath(stack, [], f"{bridge.name} passes that VLAN to {users[0]}") if users else VlanPath(stack, below)


class Placer:
    """The placer decides for one subport at a time."""

    def __init__(self, trunks: Sequence[Trunk], topology: Topology, elsewhere: Sequence[Interface]) -> None:
        self._topology = topology
        self._vlans: Dict[Optional[int], List[Interface]] = defaultdict(list)
        self._by_mac: Dict[Optional[str], List[Interface]] = defaultdict(list)
        for each in [*topology.by_name.values(), *elsewhere]:
            if each.vlan:
                self._vlans[each.vlan].append(each)
            for mac in {each.mac, *each.learned}:
                self._by_mac[mac].append(each)
        self._mac_counts = Counter(subport.mac for trunk in trunks for subport in trunk.subports)
        self._mac_counts.update(mac for nic in topology.nics for mac in (nic.mac, nic.permanent_mac))

    def has_interface(self, subport: Subport) -> bool:
        return any(each.mac == subport.mac for each in self._vlans[subport.vlan])

    def decide(self, trunk: Trunk, stack: Stack, subport: Subport, excluded: bool) -> Vlan:
        """Return the subport's VLAN, which has no name if it does not exist. The tool's own gives way to others."""
        path = find_vlan_path(stack, subport.vlan, self._topology)
        layers = {layer.name: layer for layer in path.layers}
        found = [each for each in self._vlans[subport.vlan] if self._is_on(each, layers)]
        ours = [each for each in found if each.made_for and each.parent in layers and not each.foreign]
        theirs = [each for each in found if each not in ours]
        ours.sort(key=lambda each: each.made_for != trunk.port_id)
        reason = "--exclude names it" if excluded else ""

        def result(existing: Optional[Interface], left_because: str) -> Vlan:
            parent = layers.get((existing and existing.parent) or "") or (path.free or stack)[-1]
            return Vlan(existing.name if existing else "", parent, trunk, subport, existing, left_because)

        in_use = [own for own in ours if self._topology.built_on(own)]
        if in_use or theirs:
            return result((in_use + theirs)[0], reason or self._why_not_adopt(in_use + theirs, layers, subport))
        reason = reason or path.obstacle or self._other_user(subport, stack)
        kept = [own for own in ours if layers[own.parent or ""] in path.free and not reason]
        return result(kept[0] if kept else None, reason)

    def _is_on(self, vlan: Interface, layers: Dict[str, Interface]) -> bool:
        """Tell whether the VLAN is on one of the layers, or on a macvlan or ipvlan of one."""
        parent = self._topology.by_name.get(vlan.parent or "")
        if not parent:
            return False
        return parent.name in layers or (parent.kind in ("macvlan", "ipvlan") and parent.parent in layers)

    def _why_not_adopt(self, vlans: Sequence[Interface], layers: Dict[str, Interface], subport: Subport) -> str:
        """Say why a change to the subport's VLAN could break something, or return "" if it could not."""
        vlan = vlans[0]
        above = self._topology.built_on(vlan)
        if len(vlans) > 1:
            return f"{vlan.name} and {vlans[1].name} both have that VLAN ID"
        if vlan.foreign:
            return f"it is served by {vlan.name}"
        if vlan.master:
            return f"{vlan.name} is a member of {vlan.master}"
        if above:
            return f"{above[0].name} is built on {vlan.name}"
        if vlan.parent not in layers:
            return f"{vlan.name} is built on {vlan.parent}"
        # A MAC is a mistake if it was inherited, or if Neutron gave it to an earlier subport.
        inherited = {mac for layer in layers.values() for mac in (layer.mac, layer.permanent_mac)}
        if subport.mac and vlan.mac not in inherited and vlan.mac[:8] != subport.mac[:8]:
            return f"{vlan.name} was given the MAC {vlan.mac}, and the subport's is {subport.mac}"
        return ""

    def _other_user(self, subport: Subport, stack: Stack) -> str:
        """Name what uses the subport with no VLAN that the tool can see, as a container or a nested VM does."""
        if not subport.mac or self._mac_counts[subport.mac] > 1:
            return ""
        for each in self._by_mac[subport.mac]:
            if each.mac != subport.mac:
                if each.master == stack[-1].name and each not in stack:
                    return f"its MAC is in use behind {each.name}"
            elif not each.vlan or (each.foreign and each.vlan == subport.vlan):
                return f"its MAC is in use on {each.name}"
        return ""


def place(
    trunks: Sequence[Trunk],
    interfaces: Sequence[Interface],
    chosen: Dict[str, str],
    exclusions: Sequence[str] = (),
    elsewhere: Sequence[Interface] = (),
) -> Placement:
    """Place every subport. `chosen` maps parent ports to interfaces, as --parent does."""
    topology = Topology(interfaces, elsewhere)
    placer = Placer(trunks, topology, elsewhere)
    problems, undecided = [], set()
    waiting: List[Tuple[Trunk, Stack, Subport]] = []
    for trunk in trunks:
        included = [subport for subport in trunk.subports if not is_excluded(trunk, subport, exclusions)]
        try:
            stack = find_stack(trunk, trunks, topology, chosen)
        except Failure as error:
            undecided.add(trunk.port_id)
            if included or not (trunk.subports or trunk.port_id in exclusions):
                problems.append(f"trunk on port {trunk.port_id} left as it is: {error}")
            continue
        waiting += [(trunk, stack, subport) for subport in trunk.subports if subport.vlan]
        problems += [f"subport {each.port_id} skipped: it has no VLAN ID" for each in included if not each.vlan]
        if not all(subport.vlan for subport in trunk.subports):
            undecided.add(trunk.port_id)

    # Bonded trunks may have one VLAN ID twice. The subport that has the interface keeps it, and a
    # new interface goes to the trunk whose MAC the bond took.
    waiting.sort(key=lambda x: (not placer.has_interface(x[2]), x[0].mac != x[1][-1].mac, x[0].port_id))
    vlans, taken = [], set(topology.by_name)
    served: Dict[Tuple[str, Optional[int]], Vlan] = {}
    for trunk, stack, subport in waiting:
        vlan = placer.decide(trunk, stack, subport, is_excluded(trunk, subport, exclusions))
        first = served.get((vlan.parent.name, subport.vlan))
        if first and not vlan.left_because:
            vlan = vlan._replace(left_because=f"it shares {first.name} with subport {first.subport.port_id}")
        if not (vlan.name or vlan.left_because):
            vlan = vlan._replace(name=vlan_name(vlan.parent.name, subport.vlan or 0, taken))
            taken.add(vlan.name)
        if vlan.name:
            served.setdefault((vlan.parent.name, subport.vlan), vlan)
        odd = [name for name in (vlan.parent.name, vlan.name) if not is_plain_name(name)]
        if odd and not vlan.left_because:
            problems.append(f"subport {subport.port_id} skipped: rename {odd[0]!r} with letters, digits and '_.+-'")
            undecided.add(trunk.port_id)
        else:
            vlans.append(vlan)

    claimed = {vlan.name for vlan in vlans}
    unwanted = [
        each
        for each in interfaces
        if each.vlan and each.name not in claimed and is_plain_name(each.name)
        # Deleting a VLAN would also delete its children, and could change its master's MAC.
        if not (each.made_for and topology.built_on(each))
        # Nothing says which trunk another's VLAN belongs to, so any undecided trunk may be its.
        if not (each.made_for in undecided if each.made_for else undecided)
    ]
    return Placement(vlans, unwanted, problems)
