"""What Neutron, or `doorstep port add`, leaves for the agent in the OVS and OVN databases.

Each record is one JSON object with a "version". Readers ignore keys that they do not know, so a
new key needs no new version.

| Key            | On ML2/OVN                                | On ML2/OVS and plain OVS   |
|----------------|-------------------------------------------|----------------------------|
| CHANNELS_KEY   | NB_Global.options, copied to SB_Global    | Open_vSwitch.external_ids  |
| OPEN_KEY       | external_ids of a network's metadata port | (in the facts)             |
| TRUNK_KEY      | external_ids of a trunk's parent port     | (in the facts)             |
| FACTS_KEY      |                                           | Port.external_ids          |
| READY_KEY      |                                           | Port.external_ids          |
"""

import hashlib
import ipaddress
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from doorstep.common.errors import InputError
from doorstep.common.model import text
from doorstep.common.model.channels import MAX_CHANNELS, Channel, parse_channel

CHANNELS_KEY = "doorstep:channels"
OPEN_KEY = "doorstep:open"
TRUNK_KEY = "doorstep:trunk_id"
FACTS_KEY = "doorstep:facts"
# The agent sets this to acknowledgement(facts) once it has acted on those facts: served the port, or skipped it.
READY_KEY = "doorstep:ready"

# The cookie of the steering flows on Neutron's bridge. The L2 extension reserves it.
STEERING_COOKIE = 0x0D00_257E_9A9F_EA9F

VERSION = 1
MAX_ADDRESSES = 64
MAX_SUBPORTS = 4094


@dataclass(frozen=True, slots=True)
class SubportFacts:
    port_id: str
    vlan: int
    mac: str | None = None
    network_id: str | None = None
    cidrs: tuple[str, ...] | None = None
    mtu: int | None = None


@dataclass(frozen=True, slots=True)
class PortFacts:
    port_id: str
    project_id: str
    network_id: str
    mac: str
    # Each fixed address with its prefix length, as in "10.0.0.5/24".
    cidrs: tuple[str, ...]
    # Neutron's device_id, unchecked: a tenant chooses it.
    device_id: str = ""
    # "neutron", or "local" when the operator vouches for the port with `doorstep port add`.
    origin: str = "neutron"
    admin_state_up: bool = True
    mtu: int | None = None
    # Gateway addresses that nothing holds, for which Doorstep answers this guest's ARP requests.
    unused_gateways: tuple[str, ...] = ()
    # IDs of the API channels that are open on the port's network.
    channels: tuple[str, ...] = ()
    # On a trunk's parent.
    trunk_id: str | None = None
    subports: tuple[SubportFacts, ...] = ()
    # On a subport, which has facts of its own on its own br-int port.
    parent_port_id: str | None = None


def encode(record: Mapping[str, object]) -> str:
    return json.dumps({"version": VERSION, **record}, sort_keys=True, separators=(",", ":"))


def decode(encoded: str, what: str) -> dict[str, Any]:
    try:
        record = json.loads(encoded)
    except (ValueError, RecursionError):
        raise InputError(f"{what} is not JSON") from None
    version = record.get("version") if isinstance(record, dict) else None
    if version != VERSION:
        raise InputError(f"{what} has format version {text.shown(version)}; this Doorstep reads {VERSION}")
    return dict(record)


def acknowledgement(encoded_facts: str) -> str:
    return hashlib.sha256(encoded_facts.encode()).hexdigest()[:16]


def encode_facts(facts: PortFacts) -> str:
    return encode(asdict(facts))


def decode_facts(encoded: str) -> PortFacts:
    record = decode(encoded, FACTS_KEY)
    try:
        return PortFacts(
            port_id=text.identifier(record["port_id"], "port ID"),
            project_id=text.token(record["project_id"], "project ID"),
            network_id=text.identifier(record["network_id"], "network ID"),
            mac=text.mac(record["mac"]),
            cidrs=parse_cidrs(record["cidrs"]),
            device_id=str(record.get("device_id") or ""),
            origin=str(record.get("origin", "neutron")),
            admin_state_up=bool(record.get("admin_state_up", True)),
            mtu=parse_mtu(record.get("mtu")),
            unused_gateways=tuple(
                str(ipaddress.IPv4Address(str(address))) for address in record.get("unused_gateways", ())
            ),
            channels=tuple(text.token(channel, "channel ID") for channel in record.get("channels", ())),
            trunk_id=_optional_id(record.get("trunk_id"), "trunk ID"),
            subports=tuple(_subport(subport) for subport in record.get("subports", ())[:MAX_SUBPORTS]),
            parent_port_id=_optional_id(record.get("parent_port_id"), "parent port ID"),
        )
    except KeyError as error:
        raise InputError(f"{FACTS_KEY} lacks {error}") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{FACTS_KEY} is malformed: {text.shown(str(error))}") from None


def encode_channels(definitions: Mapping[str, Mapping[str, object]]) -> str:
    """By channel ID: its "name", and its keys as in the channels file, without the grants."""
    return encode({"channels": definitions})


def decode_channels(encoded: str) -> tuple[dict[str, Channel], dict[str, str]]:
    """The usable channels by ID, and why each of the others is not."""
    definitions = decode(encoded, CHANNELS_KEY).get("channels")
    if not isinstance(definitions, dict) or len(definitions) > MAX_CHANNELS:
        raise InputError(f"{CHANNELS_KEY} must hold at most {MAX_CHANNELS} channels, by ID")
    channels, refused = {}, {}
    for channel_id, definition in definitions.items():
        try:
            if not isinstance(definition, dict):
                raise InputError("its definition is not an object")
            keys = {k: v for k, v in definition.items() if k not in ("name", "networks", "projects")}
            name = str(definition.get("name"))
            channels[channel_id] = parse_channel(name, keys, text.token(channel_id, "channel ID"))
        except InputError as error:
            refused[channel_id] = str(error)
    return channels, refused


def encode_open(channel_ids: Iterable[str]) -> str:
    return encode({"channels": sorted(channel_ids)})


def decode_open(encoded: str) -> tuple[str, ...]:
    channel_ids = decode(encoded, OPEN_KEY).get("channels")
    if not isinstance(channel_ids, list):
        raise InputError(f"{OPEN_KEY} must hold a list of channel IDs")
    return tuple(text.token(channel_id, "channel ID") for channel_id in channel_ids)


def parse_cidrs(values: Iterable[object]) -> tuple[str, ...]:
    cidrs: dict[str, None] = {}
    for value in values:
        try:
            if not isinstance(value, str) or "%" in value:
                raise ValueError
            cidrs[str(ipaddress.ip_interface(value))] = None
        except ValueError:
            raise InputError(f"{text.shown(value)} is not an IP address") from None
        if len(cidrs) > MAX_ADDRESSES:
            raise InputError(f"the port has more than {MAX_ADDRESSES} addresses")
    return tuple(cidrs)


def parse_mtu(value: object) -> int | None:
    """None for anything but a usable MTU: Neutron writes "" and "None" for an unknown one."""
    digits = str(value)
    usable = digits.isascii() and digits.isdigit() and len(digits) <= 5 and 68 <= int(digits) <= 65535
    return int(digits) if usable else None


def parse_vlan(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= 4094:
        raise InputError(f"VLAN {text.shown(value)} is not from 1 to 4094")
    return value


def _optional_id(value: object, what: str) -> str | None:
    return None if value is None else text.identifier(value, what)


def _subport(record: Mapping[str, Any]) -> SubportFacts:
    return SubportFacts(
        port_id=text.identifier(record["port_id"], "subport ID"),
        vlan=parse_vlan(record["vlan"]),
        mac=None if record.get("mac") is None else text.mac(record["mac"]),
        network_id=_optional_id(record.get("network_id"), "network ID"),
        cidrs=None if record.get("cidrs") is None else parse_cidrs(record["cidrs"]),
        mtu=parse_mtu(record.get("mtu")),
    )
