"""Merge a guest's trunks into the documents that Nova sent for it.

`trunks` is the list that /doorstep/v1/trunks serves. A document that is not what Nova should have
sent raises ValueError, whose message never quotes it.

One link that cloud-init cannot use makes it drop its whole network configuration, so a subport
that cannot be described in full is left out of network_data.json.
"""

import functools
import ipaddress
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from doorstep.common.contracts.table import SubportEntry, TrunkEntry
from doorstep.common.model.text import FLAGS

DETAILS_PREFIX = "trunk_details::"
LINKS_KEY = "doorstep:trunk_links"


Record = Mapping[str, Any]


def add_trunk_details(meta_data: bytes, trunks: Sequence[TrunkEntry]) -> bytes:
    document, meta = _read_meta_data(meta_data)
    details: dict[str, str] = {}
    # Sorted, so that the same parent keeps the short key when two share a MAC.
    for trunk in sorted(trunks, key=lambda trunk: trunk.port_id):
        if trunk.mac_address is None:
            continue
        key = DETAILS_PREFIX + trunk.mac_address
        details[f"{key}::{trunk.port_id}" if key in details else key] = json.dumps(msgspec.to_builtins(trunk))
    if not details:
        return meta_data
    return json.dumps(document | {"meta": meta | details}).encode()


def wants_links(meta_data: bytes, default: bool) -> bool:
    """Return the instance's own choice, or `default` if it made none that can be read as yes or no."""
    _, meta = _read_meta_data(meta_data)
    return FLAGS.get(str(meta.get(LINKS_KEY)).strip().lower(), default)


def add_vlan_links(network_data: bytes, trunks: Sequence[TrunkEntry]) -> bytes:
    document = _read_object(network_data, "network_data.json")
    links, networks = _entries(document, "links"), _entries(document, "networks")
    link_ids = {link["id"] for link in links}
    network_ids = {network["id"] for network in networks}
    vlans = {(str(link.get("vlan_link")), str(link.get("vlan_id"))) for link in links if _is_vlan(link)}
    nics = [link for link in links if not _is_vlan(link)]

    new_links: list[Record] = []
    new_networks: list[Record] = []
    for trunk in trunks:
        parent = _parent_link(nics, trunk)
        if parent is None:
            continue
        for subport in filter(_is_describable, trunk.trunk_details.sub_ports):
            vlan = (parent["id"], str(subport.segmentation_id))
            if vlan in vlans:
                continue
            vlans.add(vlan)
            link = _vlan_link(_unique(".".join(vlan), link_ids), parent, subport)
            new_links.append(link)
            new_networks.extend(_static_networks(link["id"], subport, network_ids))
    if not new_links:
        return network_data
    document |= {"links": links + new_links, "networks": networks + new_networks}
    document.setdefault("services", [])
    return json.dumps(document).encode()


def _read_object(data: bytes, name: str) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        raise ValueError(f"{name} is not JSON") from None
    if not isinstance(document, dict):
        raise ValueError(f"{name} is not a JSON object")
    return document


def _read_meta_data(data: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    document = _read_object(data, "meta_data.json")
    meta = document.get("meta", {})
    if not isinstance(meta, dict):
        raise ValueError('"meta" in meta_data.json is not an object')
    return document, meta


def _entries(document: Record, key: str) -> list[Record]:
    # Nova sends {} for an instance without network information.
    entries = document.get(key, [])
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and isinstance(entry.get("id"), str) for entry in entries
    ):
        raise ValueError(f'"{key}" in network_data.json is not a list of objects that each have an "id"')
    return entries


def _is_vlan(link: Record) -> bool:
    return link.get("type") == "vlan"


def _parent_link(nics: Sequence[Record], trunk: TrunkEntry) -> Record | None:
    """Return None if the parent has no link, as when its port has no subnet, or if several might be it."""
    matches = [nic for nic in nics if nic.get("vif_id") == trunk.port_id] or [
        # A document from metadata_dir need not name ports.
        nic
        for nic in nics
        if not nic.get("vif_id") and str(nic.get("ethernet_mac_address")).lower() == trunk.mac_address
    ]
    return matches[0] if len(matches) == 1 else None


def _is_describable(subport: SubportEntry) -> bool:
    return subport.segmentation_type == "vlan" and 1 <= subport.segmentation_id <= 4094 and bool(subport.mac_address)


def _unique(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _vlan_link(link_id: str, parent: Record, subport: SubportEntry) -> dict[str, Any]:
    link = {
        "id": link_id,
        "type": "vlan",
        "vif_id": subport.port_id,
        "vlan_link": parent["id"],
        "vlan_id": subport.segmentation_id,
        "vlan_mac_address": subport.mac_address,
    }
    # Nova withholds the parent's MTU when DHCP sets it. Any figure here might then exceed it,
    # which Linux refuses, and would outlive a change to the network.
    if isinstance(parent.get("mtu"), int) and subport.mtu is not None:
        link["mtu"] = min(subport.mtu, parent["mtu"])
    return link


def _static_networks(link_id: str, subport: SubportEntry, taken: set[str]) -> Iterator[dict[str, Any]]:
    """They are static and have no routes, since DHCP on a subport would compete for the default and metadata routes."""
    for number, cidr in enumerate(subport.cidrs or ()):
        address, _, prefix = cidr.partition("/")
        version = 6 if ":" in address else 4
        if (version, prefix) == (4, "32"):
            continue  # Nova's schema has no such netmask.
        yield {
            "id": _unique(f"{link_id}-{number}", taken),
            "type": f"ipv{version}",
            "link": link_id,
            "network_id": subport.network_id or "",
            "ip_address": address,
            "netmask": _netmask(version, int(prefix)),
            "routes": [],
        }


@functools.cache
def _netmask(version: int, prefix: int) -> str:
    return str(ipaddress.ip_network(("0.0.0.0" if version == 4 else "::", prefix)).netmask)
