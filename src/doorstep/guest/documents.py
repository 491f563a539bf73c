"""The service's documents are checked whole and turned into typed values."""

import contextlib
import ipaddress
import re
from typing import Any, List, NamedTuple, Optional

from doorstep.guest.system import Failure

METADATA_IPV4 = "169.254.169.254"
METADATA_IPV6 = "fe80::a9fe:a9fe"
IDENTIFIER = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
UNICAST_MAC = r"[0-9a-fA-F][02468aceACE](:[0-9a-fA-F]{2}){5}"


class Unavailable(Failure):
    """The service gave no usable answer; trying again may work."""


class Subport(NamedTuple):
    """A field is None if the service does not know its value."""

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
