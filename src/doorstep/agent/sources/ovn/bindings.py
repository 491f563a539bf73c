"""Read one Port_Binding row. Nothing in a row is trusted."""

import bisect
import ipaddress
import re
import socket

from msgspec import Struct
from msgspec.structs import replace

from doorstep.common.contracts import records
from doorstep.common.errors import InputError
from doorstep.common.model import text
from doorstep.common.model.addresses import is_ipv4
from doorstep.common.model.policy import Overrides
from doorstep.hypervisor.ovsdb.database import Row

_MAC = re.compile(r"\s*([0-9a-f]{1,2}(?::[0-9a-f]{1,2}){5})(?!\S)")
_IPV4 = re.compile(r"(?<= )[0-9]{1,3}(?:\.[0-9]{1,3}){3}(?![^ ])")


class Binding(Struct, frozen=True):
    """This is the row of a VM's port, an external port or a subport."""

    name: str
    external: bool
    datapath: int
    chassis: int | None
    # It is going to these, or is also bound to them, during a live migration.
    other_chassis: frozenset[int]
    parent: str | None
    tag: int | None
    device_id: str
    # OVN delivers frames for any of these to it.
    claimed_macs: frozenset[str]
    # This is empty if the row has none, or has several and does not show which is the port's own.
    mac: str
    cidrs: tuple[str, ...]
    mtu: int | None
    trunk_id: str | None
    omissions: tuple[str, ...]
    # This says why the fields below could not be read.
    problem: str | None = None
    port_id: str = ""
    project_id: str = ""
    network_id: str = ""
    policy: Overrides = ()
    # A live migration is taking it to these.
    destinations: frozenset[int] = frozenset()


class Localport(Struct, frozen=True):
    """This is the row of a network's metadata port."""

    name: str
    datapath: int
    device_id: str
    mac: str
    mtu: int | None
    open_channels: tuple[str, ...]
    # They are packed and sorted, so that a network of thousands of subnets costs a guest one search.
    addresses: tuple[bytes, ...]
    policy: Overrides = ()
    omissions: tuple[str, ...] = ()
    # Neutron makes the port in the network's project.
    project_id: str = ""

    def next_hops(self, cidrs: tuple[str, ...]) -> tuple[str, ...]:
        hops = []
        for network in (ipaddress.IPv4Interface(cidr).network for cidr in cidrs if is_ipv4(cidr)):
            index = bisect.bisect_left(self.addresses, network.network_address.packed)
            if index < len(self.addresses) and self.addresses[index] <= network.broadcast_address.packed:
                hops.append(socket.inet_ntoa(self.addresses[index]))
        return tuple(dict.fromkeys(hops))


def read_row(row: Row) -> Binding | Localport | None:
    """Return None for the kinds of port that do not concern Doorstep."""
    if row["type"] == "localport":
        return _localport(row)
    if row["type"] not in ("", "external"):
        return None
    ids = row["external_ids"]
    additional = {*row.get("additional_chassis", ()), *row.get("requested_additional_chassis", ())}
    others = {row.get("requested_chassis"), *additional}
    omissions: list[str] = []
    mac, addresses = _addresses(row["mac"], ids.get("neutron:cidrs", ""))
    cidrs = records.usable_cidrs(addresses, bool(row["parent_port"]), omissions)
    policy = records.decode_policy(ids.get(records.POLICY_KEY), omissions)
    trunk_id = ids.get(records.TRUNK_KEY, "")
    binding = Binding(
        name=row["logical_port"],
        external=row["type"] == "external",
        datapath=row["datapath"],
        chassis=row["chassis"],
        other_chassis=frozenset(filter(None, others)),
        parent=row["parent_port"],
        tag=row["tag"],
        device_id=ids.get("neutron:device_id", ""),
        claimed_macs=frozenset(filter(None, map(_mac_of, row["mac"]))),
        mac=mac,
        cidrs=cidrs,
        mtu=records.parse_mtu(ids.get("neutron:mtu")),
        trunk_id=trunk_id.lower() if text.is_uuid(trunk_id) else None,
        omissions=tuple(omissions),
        policy=policy,
        destinations=frozenset(additional - {row.get("requested_chassis")}),
    )
    # Without a usable name here, the network is known by its metadata port.
    network = ids.get("neutron:network_name", "").removeprefix("neutron-")
    try:
        return replace(
            binding,
            port_id=text.token(row["logical_port"], "port ID"),
            project_id=text.token(ids.get("neutron:project_id", ""), "neutron:project_id"),
            network_id=text.identifier(network, "neutron:network_name") if text.is_token(network) else "",
        )
    except InputError as error:
        return replace(binding, problem=str(error))


def _mac_of(entry: str) -> str:
    """Return the MAC as OVN reads it, which allows single digits, or nothing for an entry such as "unknown"."""
    found = _MAC.match(entry.lower())
    return ":".join(octet.zfill(2) for octet in found[1].split(":")) if found else ""


def _addresses(entries: tuple[str, ...], neutron_cidrs: str) -> tuple[str, list[str]]:
    """Pick out the port's own MAC and fixed addresses from those of its address pairs."""
    candidates = [entry.split() for entry in entries if _mac_of(entry)]
    prefixes = {cidr.partition("/")[0]: cidr for cidr in neutron_cidrs.split()}
    for narrower in (lambda words: len(words) > 1, lambda words: not prefixes.keys().isdisjoint(words)):
        candidates = list(filter(narrower, candidates)) or candidates
    if len(candidates) != 1:
        return "", list(prefixes.values())
    mac, *addresses = candidates[0]
    return _mac_of(mac), [prefixes.get(address, address) for address in addresses]


def _localport(row: Row) -> Localport | None:
    ids = row["external_ids"]
    device_id = ids.get("neutron:device_id", "")
    entry = next((entry for entry in row["mac"] if entry != "unknown"), "")
    if not device_id.startswith("ovnmeta-"):
        return None
    try:
        mac = text.mac(entry[:17])
        addresses = tuple(sorted(map(socket.inet_aton, _IPV4.findall(entry))))
    except (InputError, OSError):
        return None
    try:
        open_channels = records.decode_open(ids[records.OPEN_KEY]) if records.OPEN_KEY in ids else ()
    except InputError:
        # Channels are closed by default, and metadata does not depend on them.
        open_channels = ()
    mtu = records.parse_mtu(ids.get("neutron:mtu"))
    said: list[str] = []
    policy = records.decode_policy(ids.get(records.POLICY_KEY), said)
    name, datapath, project_id = row["logical_port"], row["datapath"], ids.get("neutron:project_id", "")
    return Localport(name, datapath, device_id, mac, mtu, open_channels, addresses, policy, tuple(said), project_id)
