"""These pure functions turn trunks and interfaces into `ip` commands."""

import ipaddress
import re
import zlib
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Set

from doorstep.guest.documents import METADATA_IPV4, METADATA_IPV6, Subport, Trunk
from doorstep.guest.interfaces import ALIAS_PREFIX, Interface, nics
from doorstep.guest.system import Failure

MAX_NAME_LENGTH = 15


class Vlan(NamedTuple):
    """This is the VLAN interface that a subport has, or is to get."""

    name: str
    parent: Interface
    trunk: Trunk
    subport: Subport
    existing: Optional[Interface]


class Placement(NamedTuple):
    vlans: List[Vlan]
    # These VLAN interfaces certainly serve no subport, whoever made them.
    unwanted: List[Interface]
    problems: List[str]


def is_plain_name(name: str) -> bool:
    """Tell whether `ip -batch` and systemd read the name as text. Linux also allows quotes and '#'."""
    return re.fullmatch(r"[A-Za-z0-9_.+-]+", name) is not None


def find_parent(
    trunk: Trunk, trunks: Sequence[Trunk], interfaces: Sequence[Interface], chosen: Dict[str, str]
) -> Interface:
    advice = f"name it with --parent {trunk.port_id}=INTERFACE"
    if trunk.port_id in chosen:
        matches = [each for each in interfaces if each.name == chosen[trunk.port_id]]
        if not matches:
            raise Failure(f"--parent names {chosen[trunk.port_id]}, which is not an Ethernet interface here")
    else:
        free = [nic for nic in nics(interfaces) if nic.name not in chosen.values()]
        matches = [nic for nic in free if trunk.mac and trunk.mac in (nic.mac, nic.permanent_mac)]
        if not matches:
            raise Failure(f"no NIC has its MAC {trunk.mac}; if the MAC was changed, {advice}")
        if len(matches) > 1:
            raise Failure(f"{' and '.join(nic.name for nic in matches)} share its MAC {trunk.mac}; {advice}")
        if sum(other.mac == trunk.mac and other.port_id not in chosen for other in trunks) > 1:
            raise Failure(f"another trunk's parent also has the MAC {trunk.mac}; {advice}")
    if not is_plain_name(matches[0].name):
        raise Failure(f"the name {matches[0].name!r} has characters other than letters, digits and '_.+-'")
    return matches[0]


def vlan_name(parent: str, vlan: int, taken: Set[str]) -> str:
    """Return the name that cloud-init would give the VLAN, unless that is too long or taken."""
    name, attempt = f"{parent}.{vlan}", 0
    while len(name) > MAX_NAME_LENGTH or name in taken:
        name = f"{parent[:6]}{zlib.crc32(parent.encode(), attempt) & 0xFFFF:04x}.{vlan}"
        attempt += 1
    return name


def place(trunks: Sequence[Trunk], interfaces: Sequence[Interface], chosen: Dict[str, str]) -> Placement:
    unclaimed = {(each.parent, each.vlan): each for each in interfaces if each.vlan}
    taken = {each.name for each in interfaces}
    vlans, problems = [], []
    undecided: Set[str] = set()
    for trunk in trunks:
        try:
            parent = find_parent(trunk, trunks, interfaces, chosen)
        except Failure as error:
            problems.append(f"trunk on port {trunk.port_id} left as it is: {error}")
            undecided.add(trunk.port_id)
            continue
        for subport in trunk.subports:
            if subport.vlan is None:
                problems.append(f"subport {subport.port_id} skipped: it has no VLAN ID")
                undecided.add(trunk.port_id)
                continue
            existing = unclaimed.pop((parent.name, subport.vlan), None)
            name = existing.name if existing else vlan_name(parent.name, subport.vlan, taken)
            taken.add(name)
            if is_plain_name(name):
                vlans.append(Vlan(name, parent, trunk, subport, existing))
            else:
                problems.append(f"subport {subport.port_id} skipped: rename its interface {name!r}")
    unwanted = [
        each
        for each in unclaimed.values()
        # Nothing says which trunk another's VLAN belongs to, so any undecided trunk may be its.
        if is_plain_name(each.name) and not (each.made_for in undecided if each.made_for else undecided)
    ]
    return Placement(vlans, unwanted, problems)


def creation(vlan: Vlan) -> List[str]:
    address = f" address {vlan.subport.mac}" if vlan.subport.mac else ""
    return [
        f"link add link {vlan.parent.name} name {vlan.name}{address} type vlan id {vlan.subport.vlan}",
        f"link set dev {vlan.name} alias {ALIAS_PREFIX}{vlan.trunk.port_id}",
    ]


def link_local(mac: str) -> str:
    octets = bytes.fromhex(mac.replace(":", ""))
    identifier = bytes([octets[0] ^ 2]) + octets[1:3] + b"\xff\xfe" + octets[3:]
    return str(ipaddress.IPv6Address(b"\xfe\x80" + bytes(6) + identifier)) + "/64"


def corrections(vlan: Vlan) -> List[str]:
    interface, subport, commands = vlan.existing, vlan.subport, []
    if interface and interface.made_for and interface.made_for != vlan.trunk.port_id:
        commands.append(f"link set dev {vlan.name} alias {ALIAS_PREFIX}{vlan.trunk.port_id}")
    if interface and subport.mac and interface.mac != subport.mac:
        commands.append(f"link set dev {vlan.name} address {subport.mac}")
        # Port security admits only the link-local address that follows from the MAC. Taking the
        # interface down would renew it too, but would drop its routes.
        if link_local(interface.mac) in interface.cidrs:
            commands.append(f"address replace {link_local(subport.mac)} dev {vlan.name}")
            commands.append(f"address del {link_local(interface.mac)} dev {vlan.name}")
    mtu = subport.mtu and min(subport.mtu, vlan.parent.mtu)
    if mtu and mtu != (interface or vlan.parent).mtu:
        commands.append(f"link set dev {vlan.name} mtu {mtu}")
    if not (interface and interface.up):
        commands.append(f"link set dev {vlan.name} up")
    return commands


def protected_networks(interfaces: Sequence[Interface]) -> List[Any]:
    """Return the networks whose traffic a subport's prefix must not take. Tenants' ranges may overlap."""
    cidrs = {cidr for each in interfaces if not each.vlan for cidr in each.cidrs}
    return [ipaddress.ip_interface(cidr).network for cidr in cidrs | {METADATA_IPV4, METADATA_IPV6}]


def address_changes(
    name: str, present: Sequence[str], ours: Sequence[str], wanted: Sequence[str], protected: Sequence[Any]
) -> List[str]:
    stale = [cidr for cidr in ours if cidr in present and cidr not in wanted]
    commands = [f"address del {cidr} dev {name}" for cidr in stale]
    # DHCPv6 clients hold the same address as a /128.
    held = {cidr.split("/")[0] for cidr in present if cidr not in stale}
    for cidr in wanted:
        if cidr.split("/")[0] in held:
            continue
        network = ipaddress.ip_interface(cidr).network
        overlaps = any(network.version == other.version and network.overlaps(other) for other in protected)
        # Neutron has already made sure that the address is unique.
        flags = " nodad" if network.version == 6 else " broadcast +"
        commands.append(f"address add {cidr} dev {name}{flags}{' noprefixroute' if overlaps else ''}")
    return commands
