#!/usr/bin/env python3
"""doorstep-guest: keep this VM's VLAN interfaces in step with its OpenStack trunks.

One file for Python 3.6 or later and iproute2, because guests on isolated networks cannot install
anything. Its rules:

- An answer is checked whole before anything changes.
- It deletes only interfaces that carry its alias, and only addresses that its state file lists.
  A VLAN that something else made is corrected, never deleted.
- It adds no route but an address's own prefix, and not even that where it would take traffic from
  another interface or from the metadata address.
"""

import argparse
import contextlib
import fcntl
import fnmatch
import glob
import http.client
import ipaddress
import json
import os
import random
import re
import socket
import struct
import subprocess
import sys
import time
import urllib.parse
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple, TypeVar

METADATA_IPV4 = "169.254.169.254"
METADATA_IPV6 = "fe80::a9fe:a9fe"
TRUNKS_PATH = "/doorstep/v1/trunks"
CHANNELS_PATH = "/doorstep/v1/channels"

STATE_FOLDER = "/run/doorstep-guest"
STATE_FILE = STATE_FOLDER + "/state.json"
STATE_VERSION = 1
NETWORKD_FILE = "/run/systemd/network/00-doorstep-guest.network"
NETWORKD_FOLDERS = ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")
INSTALLED_TOOL = "/usr/local/bin/doorstep-guest"
UNIT = "doorstep-guest.service"
# An interface that this tool made has this alias, followed by its trunk's parent port.
ALIAS_PREFIX = "doorstep-guest:1:"

CONNECT_SECONDS = 3
# The service holds a request for up to 10 s while it is not ready.
ANSWER_SECONDS = 15
RECHECK_SECONDS = 30
RECHECK_SECONDS_AFTER_PROBLEM = 5
MAX_BACKOFF_SECONDS = 30
MAX_ANSWER_BYTES = 32 << 20
MAX_NAME_LENGTH = 15
DHCP_TRIES = 3
DHCP_AT_ONCE = 32

T = TypeVar("T")


class Failure(Exception):
    """Shown as one line, without a traceback."""


class Unavailable(Failure):
    """The service gave no usable answer; trying again may work."""


def say(message: str) -> None:
    print(message, flush=True)


def warn(message: str) -> None:
    print("doorstep-guest: " + message, file=sys.stderr, flush=True)


def printable(value: object) -> str:
    return "".join(character if character.isprintable() else "?" for character in str(value))


# The service's documents


class Subport(NamedTuple):
    """None stands for what the service does not know."""

    port_id: str
    vlan: Optional[int]
    mac: Optional[str]
    cidrs: Optional[List[str]]
    mtu: Optional[int]
    network_id: Optional[str]


class Trunk(NamedTuple):
    port_id: str
    mac: Optional[str]
    subports: List[Subport]


IDENTIFIER = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
UNICAST_MAC = r"[0-9a-fA-F][02468aceACE](:[0-9a-fA-F]{2}){5}"


def bad_answer(key: str, value: object) -> Unavailable:
    return Unavailable(f"bad answer: {key} is {value!r:.60}")


def field(record: object, key: str, kind: type, required: bool = False) -> Any:
    if not isinstance(record, dict):
        raise bad_answer(f"the object that should hold {key}", record)
    value = record.get(key)
    if type(value) is not kind and (required or value is not None):
        raise bad_answer(key, value)
    return value


def text_field(record: object, key: str, pattern: str, required: bool = False) -> Any:
    value = field(record, key, str, required)
    if value is not None and not re.fullmatch(pattern, value):
        raise bad_answer(key, value)
    return value


def number_field(record: object, key: str, lowest: int, highest: int) -> Any:
    value = field(record, key, int)
    if value is not None and not lowest <= value <= highest:
        raise bad_answer(key, value)
    return value


def mac_field(record: object) -> Optional[str]:
    mac: Optional[str] = text_field(record, "mac_address", UNICAST_MAC)
    return mac and mac.lower()


def parse_cidr(value: object) -> str:
    if isinstance(value, str) and re.fullmatch(r"[0-9a-fA-F:.]+/[0-9]+", value):
        with contextlib.suppress(ValueError):
            return str(ipaddress.ip_interface(value))
    raise bad_answer("an entry of cidrs", value)


def parse_subport(record: object) -> Subport:
    cidrs = field(record, "cidrs", list)
    is_vlan = field(record, "segmentation_type", str) == "vlan"
    return Subport(
        port_id=text_field(record, "port_id", IDENTIFIER, required=True),
        vlan=number_field(record, "segmentation_id", 1, 4094) if is_vlan else None,
        mac=mac_field(record),
        cidrs=None if cidrs is None else sorted({parse_cidr(cidr) for cidr in cidrs}),
        mtu=number_field(record, "mtu", 68, 65535),
        network_id=text_field(record, "network_id", IDENTIFIER),
    )


def parse_trunks(document: object) -> List[Trunk]:
    trunks = []
    for record in field(document, "trunks", list, required=True):
        details = field(record, "trunk_details", dict, required=True)
        subports = [parse_subport(entry) for entry in field(details, "sub_ports", list, required=True)]
        port_id = text_field(record, "port_id", IDENTIFIER, required=True)
        vlans = [subport.vlan for subport in subports if subport.vlan]
        if len(set(vlans)) != len(vlans):
            raise Unavailable(f"bad answer: the trunk on port {port_id} has one VLAN twice")
        trunks.append(Trunk(port_id, mac_field(record), subports))
    return trunks


def parse_channels(document: object) -> List[List[object]]:
    return [
        [
            field(record, "name", str, required=True),
            field(record, "protocol", str, required=True),
            field(record, "port", int, required=True),
            field(record, "description", str) or "",
        ]
        for record in field(document, "channels", list, required=True)
    ]


# This machine's interfaces


class Link(NamedTuple):
    ifindex: int
    name: str
    # Empty for a real NIC; otherwise "vlan", "bridge" and so on.
    kind: str
    mac: str
    permanent_mac: Optional[str]
    mtu: int
    up: bool
    master: Optional[str]
    parent: Optional[str]
    vlan: Optional[int]
    # The parent port of the trunk for which this tool made it.
    made_for: Optional[str]
    cidrs: List[str]


def run(command: Sequence[str], feed: str = "") -> Tuple[int, str, str]:
    # cloud-init and cron leave the sbin folders out of PATH.
    path = os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"
    try:
        done = subprocess.run(
            command,
            input=feed.encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=dict(os.environ, PATH=path, LC_ALL="C"),
        )
    except OSError as error:
        raise Failure(f"cannot run {command[0]}: {error.strerror}") from None
    return done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")


def output_of(*command: str) -> str:
    status, output, errors = run(command)
    if status:
        raise Failure(f"{' '.join(command)} failed: {' '.join(errors.split())}")
    return output


def found(pattern: str, text: str) -> Optional[str]:
    match = re.search(pattern, text)
    return match.group(1) if match else None


def parse_links(link_lines: str, address_lines: str) -> List[Link]:
    """Ethernet interfaces, from `ip -oneline`: older guests' iproute2 has no JSON."""
    cidrs: Dict[int, List[str]] = {}
    for index, cidr in re.findall(r"(?m)^(\d+): \S+\s+inet6? (\S+/\d+) ", address_lines):
        cidrs.setdefault(int(index), []).append(str(ipaddress.ip_interface(cidr)))
    links = []
    for line in link_lines.split("\n"):
        line, _, alias = line.partition("\\    alias ")
        head = re.match(r"(\d+): ([^\s@]+)(?:@(\S+))?: <(\S*)> mtu (\d+) .*? link/ether (\S+)", line)
        if not head:
            continue
        index, name, parent, flags, mtu, mac = head.groups()
        kind = found(r"link/ether [^\\]*\\    (\w+)", line) or ""
        vlan = found(r"\\    vlan (?:protocol 802\.1Q )?id (\d+)", line)
        links.append(
            Link(
                ifindex=int(index),
                name=name,
                kind="" if kind in ("altname", "vf") or kind.endswith("_slave") else kind,
                mac=mac,
                permanent_mac=found(r" (?:permaddr|perm_hwaddr) (\S+)", line),
                mtu=int(mtu),
                up="UP" in flags.split(","),
                master=found(r" master (\S+)", line),
                parent=parent,
                vlan=int(vlan) if vlan else None,
                made_for=found(f"^{ALIAS_PREFIX}({IDENTIFIER})", alias),
                cidrs=cidrs.get(int(index), []),
            )
        )
    return links


def read_links() -> List[Link]:
    return parse_links(output_of("ip", "-o", "-d", "link", "show"), output_of("ip", "-o", "address", "show"))


def nics(links: Sequence[Link]) -> List[Link]:
    """Beside a real NIC, a veth leads to a container, which must not pose as the cloud."""
    return [link for link in links if not link.kind] or [link for link in links if link.kind == "veth"]


# Asking the service


class Route(NamedTuple):
    """One way to reach the service."""

    host: str
    port: int = 80
    link: Optional[Link] = None
    source: Optional[str] = None

    def __str__(self) -> str:
        where = f" on {self.link.name}" if self.link else ""
        return self.host + where + (f" from {self.source}" if self.source else "")


def metadata_routes(links: Sequence[Link]) -> List[Route]:
    by_name = {link.name: link for link in links}
    uplinks = [by_name.get(nic.master or "", nic) for nic in nics(links) if nic.up]
    routes = [Route(METADATA_IPV4)]
    routes += [Route(METADATA_IPV6, link=link) for link in uplinks if any(":" in c for c in link.cidrs)]
    for link in uplinks:
        if any("." in cidr for cidr in link.cidrs):
            routes.append(Route(METADATA_IPV4, link=link))
        # Port security drops a link-local source that is not derived from the MAC.
        sources = [cidr.split("/")[0] for cidr in link.cidrs if ":" in cidr and not cidr.startswith("fe80:")]
        routes += [Route(METADATA_IPV6, link=link, source=source) for source in sources[:2]]
    return routes


def connect(route: Route) -> socket.socket:
    if route.link is None:
        return socket.create_connection((route.host, route.port), CONNECT_SECONDS)
    is_ipv6 = ":" in route.host
    connection = socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    try:
        connection.settimeout(CONNECT_SECONDS)
        if route.source:
            connection.bind((route.source, 0))
        if is_ipv6:
            connection.connect((route.host, route.port, 0, route.link.ifindex))
        else:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(route.link.name))
            connection.connect((route.host, route.port))
    except OSError:
        connection.close()
        raise
    return connection


class Service:
    """Talks HTTP on sockets of its own, so proxy variables and redirects have no effect."""

    def __init__(self, chosen: Optional[Route]) -> None:
        self._chosen = chosen
        self._last_good = ""

    def get(self, path: str, held_seconds: int = 0) -> Tuple[object, str]:
        """The document and its ETag."""
        links = [] if self._chosen else read_links()
        routes = [self._chosen] if self._chosen else metadata_routes(links)
        on_vlans = {cidr.split("/")[0] for link in links if link.vlan for cidr in link.cidrs}
        reasons = []
        for route in sorted(routes, key=lambda route: str(route) != self._last_good):
            try:
                with connect(route) as connection:
                    # A subport is told of no trunks, which would read as "remove them all".
                    if path.startswith(TRUNKS_PATH) and connection.getsockname()[0] in on_vlans:
                        raise Unavailable("its route leads through a VLAN")
                    connection.settimeout(held_seconds + ANSWER_SECONDS)
                    answer = self._exchange(connection, route, path)
            except (OSError, http.client.HTTPException, Unavailable) as error:
                reasons.append(f"{route}: {printable(getattr(error, 'strerror', None) or error)[:200]}")
            else:
                self._last_good = str(route)
                return answer
        raise Unavailable(f"no usable answer from the metadata service ({'; '.join(reasons)})")

    @staticmethod
    def _exchange(connection: socket.socket, route: Route, path: str) -> Tuple[object, str]:
        client = http.client.HTTPConnection(route.host, route.port)
        client.sock = connection
        client.request("GET", path, headers={"User-Agent": "doorstep-guest"})
        with client.getresponse() as response:
            if response.status != 200:
                hint = "; does this cloud run Doorstep?" if response.status == 404 else ""
                raise Unavailable(f"HTTP {response.status}{hint}")
            body = response.read(MAX_ANSWER_BYTES)
            etag = response.getheader("ETag", "")
        try:
            return json.loads(body.decode()), etag
        except (ValueError, RecursionError):
            raise Unavailable("the answer is not complete JSON") from None


def backoff() -> Iterator[float]:
    """Jittered, so that a host's guests do not all return at once."""
    pause = 0.5
    while True:
        yield pause * random.uniform(0.75, 1.0)
        pause = min(pause * 2, MAX_BACKOFF_SECONDS)


def fetch(options: argparse.Namespace, path: str, parse: Callable[[object], T]) -> Tuple[object, T]:
    service, pauses = Service(options.url), backoff()
    deadline = time.monotonic() + options.timeout
    while True:
        try:
            document, _ = service.get(path)
            return document, parse(document)
        except Unavailable:
            pause = next(pauses)
            if time.monotonic() + pause > deadline:
                raise
            time.sleep(pause)


# Planning: pure functions from trunks and interfaces to `ip` commands


class Vlan(NamedTuple):
    """A subport's place on this machine."""

    name: str
    parent: Link
    trunk: Trunk
    subport: Subport
    existing: Optional[Link]


class Placement(NamedTuple):
    vlans: List[Vlan]
    # VLAN interfaces, by anyone, that certainly serve no subport.
    unwanted: List[Link]
    problems: List[str]


def is_plain_name(name: str) -> bool:
    """Linux allows quotes and '#' in a name, which `ip -batch` and systemd would read as syntax."""
    return re.fullmatch(r"[A-Za-z0-9_.+-]+", name) is not None


def find_parent(trunk: Trunk, trunks: Sequence[Trunk], links: Sequence[Link], chosen: Dict[str, str]) -> Link:
    advice = f"name it with --parent {trunk.port_id}=INTERFACE"
    if trunk.port_id in chosen:
        matches = [link for link in links if link.name == chosen[trunk.port_id]]
        if not matches:
            raise Failure(f"--parent names {chosen[trunk.port_id]}, which is not an Ethernet interface here")
    else:
        free = [nic for nic in nics(links) if nic.name not in chosen.values()]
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
    """As cloud-init names it, unless that is too long or taken."""
    name, attempt = f"{parent}.{vlan}", 0
    while len(name) > MAX_NAME_LENGTH or name in taken:
        name = f"{parent[:6]}{zlib.crc32(parent.encode(), attempt) & 0xFFFF:04x}.{vlan}"
        attempt += 1
    return name


def place(trunks: Sequence[Trunk], links: Sequence[Link], chosen: Dict[str, str]) -> Placement:
    unclaimed = {(link.parent, link.vlan): link for link in links if link.vlan}
    taken = {link.name for link in links}
    vlans, problems = [], []
    undecided: Set[str] = set()
    for trunk in trunks:
        try:
            parent = find_parent(trunk, trunks, links, chosen)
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
        link
        for link in unclaimed.values()
        # Nothing says which trunk another's VLAN belongs to, so any undecided trunk may be its.
        if is_plain_name(link.name) and not (link.made_for in undecided if link.made_for else undecided)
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
    link, subport, commands = vlan.existing, vlan.subport, []
    if link and link.made_for and link.made_for != vlan.trunk.port_id:
        commands.append(f"link set dev {vlan.name} alias {ALIAS_PREFIX}{vlan.trunk.port_id}")
    if link and subport.mac and link.mac != subport.mac:
        commands.append(f"link set dev {vlan.name} address {subport.mac}")
        # Port security admits only the link-local address that follows from the MAC. Taking the
        # interface down would renew it too, but would drop its routes.
        if link_local(link.mac) in link.cidrs:
            commands.append(f"address replace {link_local(subport.mac)} dev {vlan.name}")
            commands.append(f"address del {link_local(link.mac)} dev {vlan.name}")
    mtu = subport.mtu and min(subport.mtu, vlan.parent.mtu)
    if mtu and mtu != (link or vlan.parent).mtu:
        commands.append(f"link set dev {vlan.name} mtu {mtu}")
    if not (link and link.up):
        commands.append(f"link set dev {vlan.name} up")
    return commands


def protected_networks(links: Sequence[Link]) -> List[Any]:
    """Destinations that a subport's prefix must not capture. Tenant ranges may overlap."""
    cidrs = {cidr for link in links if not link.vlan for cidr in link.cidrs}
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


# DHCP. The system's clients differ by image, and each would install the routes that Neutron
# offers, the default and metadata routes among them. This one takes only an address.


class Lease(NamedTuple):
    cidr: str
    seconds: int


DHCP_COOKIE = b"\x63\x82\x53\x63"
DISCOVER, OFFER, REQUEST, ACK = b"\x01", b"\x02", b"\x03", b"\x05"
NETMASK, REQUESTED_ADDRESS, LEASE_TIME, MESSAGE_TYPE, SERVER, PARAMETERS, END = 1, 50, 51, 53, 54, 55, 255
ETHERTYPE_IPV4 = 0x0800


def dhcp_packet(mac: bytes, transaction: bytes, options: Dict[int, bytes]) -> bytes:
    message = struct.pack("!4B4s20x16s192x4s", 1, 1, 6, 0, transaction, mac, DHCP_COOKIE)
    for code, value in options.items():
        message += bytes([code, len(value)]) + value
    message = (message + bytes([END])).ljust(300, b"\0")
    header = struct.pack("!BxH4xBB6x4s", 0x45, 28 + len(message), 64, socket.IPPROTO_UDP, b"\xff" * 4)
    checksum = struct.pack("!H", -sum(struct.unpack("!10H", header)) % 0xFFFF)
    return header[:10] + checksum + header[12:] + struct.pack("!4H", 68, 67, 8 + len(message), 0) + message


def parse_dhcp_reply(packet: bytes, transaction: bytes) -> Tuple[bytes, Dict[int, bytes]]:
    """The offered address and the options, which are empty for any other packet."""
    if len(packet) < 20 or packet[9] != socket.IPPROTO_UDP:
        return b"", {}
    message = packet[(packet[0] & 15) * 4 + 8 :]
    if (message[:1], message[4:8], message[236:240]) != (b"\x02", transaction, DHCP_COOKIE):
        return b"", {}
    options, at = {}, 240
    while at + 1 < len(message) and message[at] != END:
        if message[at]:
            options[message[at]] = message[at + 2 : at + 2 + message[at + 1]]
            at += 1 + message[at + 1]
        at += 1
    return message[16:20], options


def request_lease(name: str) -> Optional[Lease]:
    transaction = os.urandom(4)

    def exchange(wire: socket.socket, options: Dict[int, bytes], reply: bytes) -> Tuple[bytes, Dict[int, bytes]]:
        options[PARAMETERS] = bytes([NETMASK, LEASE_TIME])
        packet = dhcp_packet(wire.getsockname()[4], transaction, options)
        for _ in range(DHCP_TRIES):
            wire.sendto(packet, (name, ETHERTYPE_IPV4, 0, 0, b"\xff" * 6))
            deadline = time.monotonic() + 1.5
            with contextlib.suppress(socket.timeout):
                while time.monotonic() < deadline:
                    address, answer = parse_dhcp_reply(wire.recv(2048), transaction)
                    if answer.get(MESSAGE_TYPE) == reply:
                        return address, answer
        raise TimeoutError

    try:
        with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as wire:
            wire.bind((name, ETHERTYPE_IPV4))
            wire.settimeout(0.5)
            address, offer = exchange(wire, {MESSAGE_TYPE: DISCOVER}, OFFER)
            request = {MESSAGE_TYPE: REQUEST, REQUESTED_ADDRESS: address, SERVER: offer[SERVER]}
            address, ack = exchange(wire, request, ACK)
        cidr = ipaddress.ip_interface(f"{socket.inet_ntoa(address)}/{socket.inet_ntoa(ack[NETMASK])}")
        return Lease(str(cidr), int.from_bytes(ack[LEASE_TIME], "big"))
    except (OSError, KeyError, ValueError):
        return None


# Applying


def read_text(path: str) -> Optional[str]:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except FileNotFoundError:
        return None


def write_if_changed(path: str, content: str, mode: int = 0o644) -> bool:
    changed = read_text(path) != content
    if changed:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path + ".new", "w", encoding="utf-8") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.chmod(path + ".new", mode)
        os.replace(path + ".new", path)
    return changed


class State:
    """The addresses and leases that this tool holds. Like the interfaces, it lasts until a reboot."""

    def __init__(self) -> None:
        self.addresses: Dict[str, List[str]] = {}
        self.leases: Dict[str, Dict[str, Any]] = {}
        content = read_text(STATE_FILE)
        if content is None:
            return
        try:
            stored = json.loads(content)
            if stored["version"] != STATE_VERSION:
                raise ValueError
            self.addresses, self.leases = dict(stored["addresses"]), dict(stored["leases"])
        except (ValueError, KeyError, TypeError):
            raise Failure(f"{STATE_FILE} is damaged or from another version; delete it") from None

    def save(self) -> None:
        stored = {"version": STATE_VERSION, "addresses": self.addresses, "leases": self.leases}
        write_if_changed(STATE_FILE, json.dumps(stored, sort_keys=True))


def might_match_vlan(network_file: str, names: Sequence[str]) -> bool:
    """Whether a .network file could apply to a VLAN with one of these names. In doubt, it could."""
    match = found(r"(?ms)^\s*\[Match\](.*?)(?:^\s*\[|\Z)", network_file) or ""

    def admits(key: str, value: str) -> bool:
        listed = " ".join(re.findall(rf"(?m)^[ \t]*{key}[ \t]*=(.*)", match)).strip()
        is_listed = any(fnmatch.fnmatchcase(value, word.strip("\"'")) for word in listed.lstrip("!").split())
        return not listed or is_listed != listed.startswith("!")

    # A VLAN has no permanent MAC.
    is_for_vlans = admits("Type", "vlan") and admits("Kind", "vlan") and admits("PermanentMACAddress", "")
    return is_for_vlans and any(admits("Name", name) for name in names)


def hide_from_networkd(names: Sequence[str], new_names: Sequence[str]) -> None:
    """A .network file that matches "e*", or the parent's MAC, would run DHCP on our VLANs.

    NetworkManager needs nothing like it: it leaves alone the VLANs that others make.
    """
    if not os.path.isdir("/run/systemd/system"):
        return
    if not names:
        with contextlib.suppress(FileNotFoundError):
            os.remove(NETWORKD_FILE)
        return
    matches = "".join(f"Name={name}\n" for name in sorted(names))
    write_if_changed(NETWORKD_FILE, f"# Written by doorstep-guest.\n[Match]\n{matches}\n[Link]\nUnmanaged=yes\n")
    # Reload only where it is needed: it restarts DHCP on each NIC whose file netplan has rewritten.
    others = [path for folder in NETWORKD_FOLDERS for path in glob.glob(folder + "/systemd/network/*.network")]
    contents = (read_text(path) for path in others if path != NETWORKD_FILE)
    is_needed = any(content and might_match_vlan(content, new_names) for content in contents)
    if is_needed and run(["systemctl", "is-active", "--quiet", "systemd-networkd.service"])[0] == 0:
        status, _, errors = run(["networkctl", "reload"])
        if status:
            warn(f"systemd-networkd will not read {NETWORKD_FILE} until it restarts: {errors.strip()}")


def set_kernel_options(name: str) -> None:
    # A router advertisement would bring a default route. Without promotion, deleting an old
    # address would take others in its subnet with it.
    for path, value in ((f"ipv6/conf/{name}/accept_ra", "0"), (f"ipv4/conf/{name}/promote_secondaries", "1")):
        with contextlib.suppress(FileNotFoundError), open("/proc/sys/net/" + path, "w") as file:
            file.write(value)


class Reconciler:
    """One pass that brings the interfaces in line with the trunks."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._mode, self._parents, self._dry_run = options.addresses, dict(options.parent), options.dry_run
        self._state = State()
        self._failed: Set[str] = set()
        self.problems: List[str] = []
        self.changed = False

    def apply(self, trunks: Sequence[Trunk]) -> None:
        links = read_links()
        vlans, unwanted, problems = place(trunks, links, self._parents)
        self.problems += problems
        self._apply_links(links, vlans, [link.name for link in unwanted if link.made_for])
        if self.changed and not self._dry_run:
            links = read_links()
        vlans = [vlan for vlan in vlans if vlan.name not in self._failed]
        released = [link.name for link in unwanted if not link.made_for]
        self._apply_addresses(links, {**{name: [] for name in released}, **self._wanted_addresses(vlans)})

    def _apply_links(self, links: Sequence[Link], vlans: Sequence[Vlan], doomed: Sequence[str]) -> None:
        new = {vlan.name: creation(vlan) for vlan in vlans if not vlan.existing}
        ours = {link.name for link in links if link.made_for and is_plain_name(link.name)}.union(new)
        self._execute({name: [f"link del dev {name}"] for name in doomed})
        if not self._dry_run:
            hide_from_networkd(list(ours.difference(doomed)), list(new))
        parents = {vlan.parent.name for vlan in vlans if not vlan.parent.up}
        self._execute({name: [f"link set dev {name} up"] for name in parents})
        self._execute(new)
        vlans = [vlan for vlan in vlans if vlan.name not in self._failed]
        for vlan in vlans:
            if vlan.name in ours and not (vlan.existing and vlan.existing.up) and not self._dry_run:
                set_kernel_options(vlan.name)
        self._execute({vlan.name: corrections(vlan) for vlan in vlans})

    def _wanted_addresses(self, vlans: Sequence[Vlan]) -> Dict[str, List[str]]:
        """By interface. One whose addresses are unknown is left out, and so keeps those it has."""
        if self._mode == "none":
            return {vlan.name: [] for vlan in vlans}
        wanted = {vlan.name: vlan.subport.cidrs for vlan in vlans if vlan.subport.cidrs is not None}
        if self._mode == "static":
            return wanted
        # Whatever made the other VLANs may run its own DHCP client on them.
        ours = [vlan for vlan in vlans if not vlan.existing or vlan.existing.made_for]
        asking = [v for v in ours if v.subport.cidrs is None or any("." in cidr for cidr in v.subport.cidrs)]
        self._renew_leases(asking)
        wanted = {vlan.name: [cidr for cidr in vlan.subport.cidrs or [] if ":" in cidr] for vlan in ours}
        for name, lease in self._state.leases.items():
            wanted[name].append(lease["cidr"])
        return wanted

    def _renew_leases(self, vlans: Sequence[Vlan]) -> None:
        now = time.monotonic()
        # A lease belongs to the subport as it was when it was asked for.
        holders = {v.name: json.dumps([v.subport.port_id, v.subport.mac, v.subport.cidrs]) for v in vlans}
        leases = {name: old for name, old in self._state.leases.items() if old["holder"] == holders.get(name)}
        self._state.leases = leases
        due = [name for name in holders if name not in leases or leases[name]["renew_at"] <= now]
        if self._dry_run:
            for name in due:
                self.changed = True
                say(f"# ask DHCP for an address on {name}")
            return
        with ThreadPoolExecutor(DHCP_AT_ONCE) as pool:
            answers = list(pool.map(request_lease, due))
        for name, lease in zip(due, answers):
            if lease:
                leases[name] = {
                    "holder": holders[name],
                    "cidr": lease.cidr,
                    "renew_at": now + lease.seconds / 2,
                }
            else:
                # An old lease stays: Neutron gives a port's address to no other.
                self.problems.append(f"{name}: no DHCP lease; is DHCP enabled on the subport's subnet?")

    def _apply_addresses(self, links: Sequence[Link], wanted: Dict[str, List[str]]) -> None:
        present = {link.name: link.cidrs for link in links}
        # By index, which a new interface of the same name does not inherit.
        keys = {link.name: str(link.ifindex) for link in links}
        recorded = self._state.addresses
        ours = {name: [c for c in recorded.get(keys[name], []) if c in present[name]] for name in present}
        protected = protected_networks(links)
        changes = {}
        for name, cidrs in wanted.items():
            has, own = present.get(name, []), ours.get(name, [])
            changes[name] = address_changes(name, has, own, cidrs, protected)
            ours[name] = own + [cidr for cidr in cidrs if cidr not in has]
        if not self._dry_run:
            # Recorded first, so that a crash leaves no address that nobody owns.
            self._state.addresses = {keys[name]: ours[name] for name in keys if ours[name]}
            self._state.save()
        self._execute(changes)

    def _execute(self, commands: Dict[str, List[str]]) -> None:
        """Run each interface's commands in one `ip` process. A failure skips the rest of that interface's."""
        pending = [(name, line) for name, lines in commands.items() for line in lines]
        while pending:
            self.changed = True
            status, errors = 0, ""
            if not self._dry_run:
                status, _, errors = run(["ip", "-batch", "-"], "".join(line + "\n" for _, line in pending))
            done = int(found(r"Command failed -:(\d+)", errors) or 1) - 1 if status else len(pending)
            for _, line in pending[:done]:
                say("ip " + line)
            if not status:
                return
            failed, line = pending[done]
            cause = " ".join(errors.split("Command failed")[0].split())
            if "Unknown device type" in cause:
                raise Failure("this kernel has no VLAN support: install or load the 8021q module")
            self.problems.append(f"ip {line}: {cause}")
            self._failed.add(failed)
            pending = [(name, line) for name, line in pending[done:] if name != failed]


def reconcile(trunks: Sequence[Trunk], options: argparse.Namespace) -> Reconciler:
    with contextlib.ExitStack() as stack:
        if not options.dry_run:
            os.makedirs(STATE_FOLDER, exist_ok=True)
            # Private, or any user could stall the tool by holding the lock.
            lock = os.open(STATE_FOLDER + "/lock", os.O_CREAT | os.O_WRONLY, 0o600)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
        reconciler = Reconciler(options)
        reconciler.apply(trunks)
        return reconciler


# Commands


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    cells = [["-" if value is None else printable(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        say(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def require_root(command: str) -> None:
    if os.geteuid():
        raise Failure(f"{command} needs root")


def show(options: argparse.Namespace) -> int:
    document, trunks = fetch(options, TRUNKS_PATH, parse_trunks)
    if options.json:
        say(json.dumps(document, indent=2))
        return 0
    placement = place(trunks, read_links(), dict(options.parent))
    names = {vlan.subport.port_id: vlan.name for vlan in placement.vlans if vlan.existing}
    for trunk in trunks:
        say(f"Trunk on port {trunk.port_id} ({trunk.mac or 'MAC unknown'})")
        rows: List[Sequence[object]] = [("VLAN", "INTERFACE", "MAC", "MTU", "ADDRESSES", "SUBPORT")]
        for sub in sorted(trunk.subports, key=lambda subport: subport.vlan or 0):
            addresses = ",".join(sub.cidrs or []) or None
            rows.append((sub.vlan, names.get(sub.port_id), sub.mac, sub.mtu, addresses, sub.port_id))
        print_table(rows if trunk.subports else [["no subports"]], indent="  ")
    if not trunks:
        say("This instance has no trunks.")
    for problem in placement.problems:
        warn(problem)
    return 0


def channels(options: argparse.Namespace) -> int:
    document, rows = fetch(options, CHANNELS_PATH, parse_channels)
    if options.json:
        say(json.dumps(document, indent=2))
    elif rows:
        print_table([["NAME", "PROTOCOL", "PORT", "DESCRIPTION"], *rows])
    else:
        say("No channels are open to this instance.")
    return 0


def apply(options: argparse.Namespace) -> int:
    if not options.dry_run:
        require_root("apply")
    outcome = reconcile(fetch(options, TRUNKS_PATH, parse_trunks)[1], options)
    for problem in outcome.problems:
        warn(problem)
    if not outcome.changed and not outcome.problems:
        say("Nothing to change.")
    return 1 if outcome.problems else 0


def watch(options: argparse.Namespace) -> int:
    require_root("watch")
    service, pauses = Service(options.url), backoff()
    etag = ""
    reported: Set[str] = set()
    while True:
        # Each return is also a chance to repair what changed on this side.
        hold = RECHECK_SECONDS_AFTER_PROBLEM if reported else RECHECK_SECONDS
        query = urllib.parse.urlencode({"wait_for_change": "true", "last_etag": etag, "timeout_sec": hold})
        started, previous = time.monotonic(), etag
        try:
            document, etag = service.get(f"{TRUNKS_PATH}?{query}", hold) if etag else service.get(TRUNKS_PATH)
            problems = reconcile(parse_trunks(document), options).problems
        except (Failure, OSError) as error:
            etag, problems, pause = "", [f"{error}; trying again"], next(pauses)
        else:
            pauses = backoff()
            # Do not spin if something on the way answers without waiting.
            pause = started + 1 - time.monotonic() if etag == previous else 0
        for problem in problems:
            if problem not in reported:
                warn(problem)
        if reported and not problems:
            say("In step with the cloud again.")
        reported = set(problems)
        time.sleep(max(pause, 0))


def unit_text(options: argparse.Namespace) -> str:
    words = [
        os.path.realpath(sys.executable),
        "-I",
        INSTALLED_TOOL,
        "watch",
        "--addresses",
        options.addresses,
    ]
    # The unversioned name outlives an upgrade of the distribution.
    if os.path.realpath("/usr/bin/python3") == words[0]:
        words[0] = "/usr/bin/python3"
    for port_id, name in options.parent:
        words += ["--parent", f"{port_id}={name}"]
    if options.url:
        host = f"[{options.url.host}]" if ":" in options.url.host else options.url.host
        words += ["--url", f"http://{host}:{options.url.port}"]
    command = " ".join(json.dumps(word, ensure_ascii=False) for word in words)
    return f"""[Unit]
Description=VLAN interfaces for this instance's OpenStack trunks
Wants=network-online.target
After=network-online.target

[Service]
ExecStart={command.replace("%", "%%").replace("$", "$$")}
SyslogIdentifier=doorstep-guest
Restart=always
RestartSec=5

[Install]
WantedBy=multi-user.target
"""


def install(options: argparse.Namespace) -> int:
    require_root("install")
    if not os.path.isdir("/run/systemd/system"):
        raise Failure("systemd is not running; have your init system run `doorstep-guest watch`")
    source = read_text(__file__) if os.path.isfile(__file__) else None
    if not source:
        raise Failure("install copies this program, so save it to a file and run that")
    changed = write_if_changed(INSTALLED_TOOL, source, 0o755)
    os.chmod(INSTALLED_TOOL, 0o755)
    changed |= write_if_changed("/etc/systemd/system/" + UNIT, unit_text(options))
    output_of("systemctl", "--no-reload", "enable", UNIT)
    if changed:
        output_of("systemctl", "daemon-reload")
    # Waiting could deadlock a boot script that the network is ordered after.
    output_of("systemctl", "--no-block", "restart" if changed else "start", UNIT)
    say(f"Installed {INSTALLED_TOOL} and started {UNIT}.")
    return 0


def parent_option(text: str) -> Tuple[str, str]:
    port_id, _, name = text.partition("=")
    if not re.fullmatch(IDENTIFIER, port_id) or not is_plain_name(name):
        raise argparse.ArgumentTypeError(f"{text!r} is not PORT_ID=INTERFACE")
    return port_id.lower() if re.fullmatch(r"[0-9a-fA-F-]{36}", port_id) else port_id, name


def url_option(text: str) -> Route:
    with contextlib.suppress(ValueError):
        url = urllib.parse.urlsplit(text)
        if url.scheme == "http" and url.hostname and url.path in ("", "/") and not url.query:
            return Route(url.hostname, url.port or 80)
    raise argparse.ArgumentTypeError(f"{text!r} is not http://HOST[:PORT]")


def seconds_option(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of seconds")
    return int(text)


OPTIONS: Dict[str, Dict[str, Any]] = {
    "--json": {"action": "store_true", "help": "print the service's document"},
    "--dry-run": {"action": "store_true", "help": "print the changes without making them"},
    "--addresses": {
        "choices": ("static", "dhcp", "none"),
        "default": "static",
        "help": "where the VLANs' addresses come from (default: static, as Neutron assigned them)",
    },
    "--parent": {
        "type": parent_option,
        "action": "append",
        "default": [],
        "metavar": "PORT_ID=INTERFACE",
        "help": "a trunk's NIC, where the MAC does not tell; may be repeated",
    },
    "--timeout": {
        "type": seconds_option,
        "default": 30,
        "metavar": "SECONDS",
        "help": "how long to keep trying the service (default: 30)",
    },
    "--url": {"type": url_option, "help": "ask here instead of at the metadata addresses"},
}
COMMANDS = (
    (show, "list this instance's trunks and subports", "--json --parent --timeout"),
    (apply, "create, correct and remove VLAN interfaces, once", "--dry-run --addresses --parent --timeout"),
    (watch, "apply now, and at every change", "--addresses --parent"),
    (install, "install this tool, with a systemd unit that runs watch", "--addresses --parent"),
    (channels, "list the service channels that are open to this instance", "--json --timeout"),
)


def parse_options(arguments: Optional[Sequence[str]]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="doorstep-guest", description="Keep this VM's VLAN interfaces in step with its OpenStack trunks."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands.required = True
    for action, summary, flags in COMMANDS:
        command = commands.add_parser(action.__name__, help=summary, description=summary)
        command.set_defaults(action=action, dry_run=False)
        for flag in [*flags.split(), "--url"]:
            command.add_argument(flag, **OPTIONS[flag])
    return parser.parse_args(arguments)


def main(arguments: Optional[Sequence[str]] = None) -> int:
    options = parse_options(arguments)
    try:
        return int(options.action(options))
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Failure, OSError) as error:
        warn(str(error))
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
