"""This machine's Ethernet interfaces are read from `ip` and `bridge`."""

import contextlib
import glob
import ipaddress
import os
import re
from collections import defaultdict
from typing import Dict, FrozenSet, List, NamedTuple, Optional, Sequence, Set

from doorstep.guest.documents import IDENTIFIER
from doorstep.guest.system import Failure, first_match, output_of

# An interface that this tool made has this alias, followed by its trunk's parent port.
ALIAS_PREFIX = "doorstep-guest:1:"
SHOW_LINKS = ("ip", "-o", "-d", "link", "show")


class Interface(NamedTuple):
    ifindex: int
    name: str
    # The kind is "vlan", "bridge" and so on. A real NIC has none.
    kind: str
    mac: str
    permanent_mac: Optional[str]
    mtu: int
    up: bool
    # The master is the bond, bridge or switch that takes this interface's frames. A VRF takes none.
    master: Optional[str]
    parent: Optional[str]
    vlan: Optional[int]
    # If this tool made the interface, this is its trunk's parent port.
    made_for: Optional[str]
    cidrs: List[str]
    # A macvlan or macvtap in this mode takes all of its parent's frames.
    passthru: bool = False
    # A bridge that filters passes only the VLAN IDs that are listed for it and for each member.
    filtering: bool = False
    tagged: FrozenSet[int] = frozenset()
    untagged: FrozenSet[int] = frozenset()
    # The bridge has seen frames from these MACs come in at this member.
    learned: FrozenSet[str] = frozenset()
    # A foreign interface is in another network namespace.
    foreign: bool = False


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
                master=None if " vrf_slave " in line else first_match(r" master (\S+)", line),
                parent=parent,
                vlan=int(vlan) if vlan else None,
                made_for=first_match(f"^{ALIAS_PREFIX}({IDENTIFIER})", alias),
                cidrs=cidrs.get(int(index), []),
                passthru=" mode passthru " in line,
                filtering=bool(re.search(r" vlan_filtering 1 (?!vlan_protocol 802\.1ad)", line)),
            )
        )
    return interfaces


def with_bridge_tables(interfaces: Sequence[Interface], vlan_lines: str, fdb_lines: str) -> List[Interface]:
    """Add what `bridge vlan show` and `bridge fdb show` say of each interface."""
    tagged: Dict[str, Set[int]] = defaultdict(set)
    untagged: Dict[str, Set[int]] = defaultdict(set)
    learned: Dict[str, Set[str]] = defaultdict(set)
    name = ""
    # Only the first of an interface's lines has its name.
    for named, vlan, flags in re.findall(r"(?m)^(\S*)[ \t]+(\d+)(.*)", vlan_lines):
        name = named or name
        (untagged if "Untagged" in flags else tagged)[name].add(int(vlan))
    for mac, name in re.findall(r"(?m)^(\S+) dev (\S+) (?!.*permanent).*master ", fdb_lines):
        learned[name].add(mac)
    return [
        x._replace(
            tagged=frozenset(tagged[x.name]), untagged=frozenset(untagged[x.name]), learned=frozenset(learned[x.name])
        )
        for x in interfaces
    ]


def read_interfaces() -> List[Interface]:
    interfaces = parse_interfaces(output_of(*SHOW_LINKS), output_of("ip", "-o", "address", "show"))
    if not any(each.kind == "bridge" for each in interfaces):
        return interfaces
    vlan_lines = output_of("bridge", "vlan", "show") if any(each.filtering for each in interfaces) else ""
    fdb_lines = ""
    # Some images have `ip` without `bridge`, and the learned MACs are only a hint.
    with contextlib.suppress(Failure):
        fdb_lines = output_of("bridge", "fdb", "show")
    return with_bridge_tables(interfaces, vlan_lines, fdb_lines)


def other_namespaces() -> List[str]:
    """Return a path for each other network namespace that has a name or a process."""
    paths = {}
    for path in glob.glob("/proc/[0-9]*/ns/net") + glob.glob("/var/run/netns/*"):
        with contextlib.suppress(OSError):
            # Any user can make a namespace inside a user namespace, and must not take a subport that way.
            if not path.startswith("/proc/") or os.path.samefile(path[:-3] + "user", "/proc/self/ns/user"):
                paths[os.stat(path).st_ino] = path
    paths.pop(os.stat("/proc/self/ns/net").st_ino, None)
    return sorted(paths.values())


def read_foreign_interfaces(interfaces: Sequence[Interface]) -> List[Interface]:
    """Return the interfaces of other namespaces. One has a parent only if that is among `interfaces`."""
    # `ip` gives only the index of a parent that is in another namespace.
    names: Dict[Optional[str], str] = {f"if{each.ifindex}": each.name for each in interfaces}
    foreign = []
    for path in other_namespaces():
        # The namespace may have ended meanwhile, and only root may enter it.
        with contextlib.suppress(Failure):
            for each in parse_interfaces(output_of("nsenter", "--net=" + path, *SHOW_LINKS), ""):
                name = f"{each.name} in another network namespace"
                foreign.append(each._replace(name=name, parent=names.get(each.parent), master=None, foreign=True))
    return foreign
