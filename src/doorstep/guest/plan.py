"""These pure functions give the `ip` commands that make and correct a VLAN interface."""

import ipaddress
from typing import Any, List, Sequence, Tuple

from doorstep.guest.documents import METADATA_IPV4, METADATA_IPV6
from doorstep.guest.interfaces import ALIAS_PREFIX, Interface
from doorstep.guest.placement import Vlan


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
    if mtu and interface and not interface.made_for:
        # Whoever made the VLAN may need its lower MTU.
        mtu = min(mtu, interface.mtu)
    if mtu and mtu != (interface or vlan.parent).mtu:
        commands.append(f"link set dev {vlan.name} mtu {mtu}")
    if not (interface and interface.up):
        commands.append(f"link set dev {vlan.name} up")
    return commands


def protected_networks(interfaces: Sequence[Interface]) -> List[Tuple[str, Any]]:
    """Return the networks whose traffic a subport's prefix must not take, each after its interface's name."""
    cidrs = [(each.name, cidr) for each in interfaces if not each.made_for for cidr in each.cidrs]
    cidrs += [("", METADATA_IPV4), ("", METADATA_IPV6)]
    return [(name, ipaddress.ip_interface(cidr).network) for name, cidr in cidrs]


def address_changes(
    name: str, present: Sequence[str], ours: Sequence[str], wanted: Sequence[str], protected: Sequence[Tuple[str, Any]]
) -> List[str]:
    stale = [cidr for cidr in ours if cidr in present and cidr not in wanted]
    commands = [f"address del {cidr} dev {name}" for cidr in stale]
    # DHCPv6 clients hold the same address as a /128.
    held = {cidr.split("/")[0] for cidr in present if cidr not in stale}
    for cidr in wanted:
        if cidr.split("/")[0] in held:
            continue
        network = ipaddress.ip_interface(cidr).network
        others = (other for holder, other in protected if holder != name and other.version == network.version)
        overlaps = any(network.overlaps(other) for other in others)
        # Neutron has already made sure that the address is unique.
        flags = " nodad" if network.version == 6 else " broadcast +"
        commands.append(f"address add {cidr} dev {name}{flags}{' noprefixroute' if overlaps else ''}")
    return commands
