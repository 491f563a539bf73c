"""This machine's Ethernet interfaces are read from `ip`."""

import ipaddress
import re
from typing import Dict, List, NamedTuple, Optional, Sequence

from doorstep.guest.documents import IDENTIFIER
from doorstep.guest.system import first_match, output_of

# An interface that this tool made has this alias, followed by its trunk's parent port.
ALIAS_PREFIX = "doorstep-guest:1:"


class Interface(NamedTuple):
    ifindex: int
    name: str
    # The kind is "vlan", "bridge" and so on. A real NIC has none.
    kind: str
    mac: str
    permanent_mac: Optional[str]
    mtu: int
    up: bool
    master: Optional[str]
    parent: Optional[str]
    vlan: Optional[int]
    # If this tool made the interface, this is its trunk's parent port.
    made_for: Optional[str]
    cidrs: List[str]


def parse_interfaces(link_lines: str, address_lines: str) -> List[Interface]:
    """Parse the output of `ip -oneline`, because the iproute2 of older guests has no JSON."""
    cidrs: Dict[int, List[str]] = {}
    for index, cidr in re.findall(r"(?m)^(\d+): \S+\s+inet6? (\S+/\d+) ", address_lines):
        cidrs.setdefault(int(index), []).append(str(ipaddress.ip_interface(cidr)))
    interfaces = []
    for line in link_lines.split("\n"):
        line, _, alias = line.partition("\\    alias ")
        head = re.match(r"(\d+): ([^\s@]+)(?:@(\S+))?: <(\S*)> mtu (\d+) .*? link/ether (\S+)", line)
        if not head:
            continue
        index, name, parent, flags, mtu, mac = head.groups()
        kind = first_match(r"link/ether [^\\]*\\    (\w+)", line) or ""
        vlan = first_match(r"\\    vlan (?:protocol 802\.1Q )?id (\d+)", line)
        interfaces.append(
            Interface(
                ifindex=int(index),
                name=name,
                kind="" if kind in ("altname", "vf") or kind.endswith("_slave") else kind,
                mac=mac,
                permanent_mac=first_match(r" (?:permaddr|perm_hwaddr) (\S+)", line),
                mtu=int(mtu),
                up="UP" in flags.split(","),
                master=first_match(r" master (\S+)", line),
                parent=parent,
                vlan=int(vlan) if vlan else None,
                made_for=first_match(f"^{ALIAS_PREFIX}({IDENTIFIER})", alias),
                cidrs=cidrs.get(int(index), []),
            )
        )
    return interfaces


def read_interfaces() -> List[Interface]:
    return parse_interfaces(output_of("ip", "-o", "-d", "link", "show"), output_of("ip", "-o", "address", "show"))


def nics(interfaces: Sequence[Interface]) -> List[Interface]:
    """Return the real NICs, or else the veths. Beside a real NIC, a veth leads to a container and not to the cloud."""
    return [each for each in interfaces if not each.kind] or [each for each in interfaces if each.kind == "veth"]
