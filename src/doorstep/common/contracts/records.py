"""Neutron, or `doorstep port add`, leaves these records for the agent in the OVS and OVN databases.

Each record is one JSON object with a "version". Readers ignore keys that they do not know, so a
new key needs no new version.

| Key            | On ML2/OVN                                | On ML2/OVS and plain OVS   |
|----------------|-------------------------------------------|----------------------------|
| CHANNELS_KEY   | NB_Global.options, copied to SB_Global    | Open_vSwitch.external_ids  |
| OPEN_KEY       | external_ids of a network's metadata port | (in the facts)             |
| TRUNK_KEY      | external_ids of a trunk's parent port     | (in the facts)             |
| POLICY_KEY     | external_ids of a port; for a network, of | (in the facts)             |
|                | its metadata port                         |                            |
| FACTS_KEY      |                                           | Port.external_ids          |
| READY_KEY      |                                           | Port.external_ids          |
| BOOT_KEY       | Port.external_ids                         | Port.external_ids          |
| SLOTS_KEY      | Port.external_ids                         |                            |
| LEAVING_KEY    | Chassis_Private.external_ids              |                            |
"""

import contextlib
import hashlib
import ipaddress
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from doorstep.common.errors import InputError
from doorstep.common.model import text
from doorstep.common.model.channel_parser import MAX_CHANNELS, parse_channel
from doorstep.common.model.channels import EVERYONE, Channel
from doorstep.common.model.policy import Overrides, usable_overrides

CHANNELS_KEY = "doorstep:channels"
OPEN_KEY = "doorstep:open"
TRUNK_KEY = "doorstep:trunk_id"
POLICY_KEY = "doorstep:policy"
FACTS_KEY = "doorstep:facts"
# The agent sets this to acknowledgement(facts) once it has acted on those facts: served the port, or skipped it.
READY_KEY = "doorstep:ready"
# The agent leaves these for its own next start: when the port's VM booted, and which slots the port has.
BOOT_KEY, SLOTS_KEY = "doorstep:boot", "doorstep:slots"

# A host tells the next one in this when the VMs that are migrating there booted.
LEAVING_KEY = "doorstep:leaving"
# This is the cookie of the steering flows on Neutron's bridge. The L2 extension reserves it.
STEERING_COOKIE = 0x0D00_257E_9A9F_EA9F

VERSION = 1
# Each address takes one of the host's slots, and a trunk may have thousands of subports.
MAX_ADDRESSES, MAX_SUBPORT_ADDRESSES = 256, 64
MAX_SUBPORTS = 4094

_Item = TypeVar("_Item")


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
    # Each fixed address has its prefix length, as in "10.0.0.5/24".
    cidrs: tuple[str, ...]
    # This is Neutron's device_id. It is unchecked, and a tenant chooses it.
    device_id: str = ""
    # This is "neutron", or "local" when the operator vouches for the port with `doorstep port add`.
    origin: str = "neutron"
    admin_state_up: bool = True
    mtu: int | None = None
    # Nothing holds these gateway addresses, so Doorstep answers this guest's ARP requests for them.
    unused_gateways: tuple[str, ...] = ()
    # IDs of the API channels that are open on the port's network.
    channels: tuple[str, ...] = ()
    # Only a trunk's parent has these.
    trunk_id: str | None = None
    subports: tuple[SubportFacts, ...] = ()
    # On a subport, which has facts of its own on its own br-int port.
    parent_port_id: str | None = None
    # The owners of the network and of the port have set these keys of the metadata policy.
    network_policy: Overrides = ()
    policy: Overrides = ()
    # The network belongs to another project than the port.
    network_is_foreign: bool = False
    # Neutron has yet to say what those are, so the port must not be served.
    awaits_policy: bool = False
    # The port is coming by live migration.
    arriving: bool = False
    # Such a port was made at this Unix time, so its VM booted no earlier.
    created_at: int | None = None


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
    return encode(asdict(facts) | {"network_policy": dict(facts.network_policy), "policy": dict(facts.policy)})


def decode_facts(encoded: str, omissions: list[str] | None = None) -> PortFacts:
    """Raise InputError if the port cannot be known. Any lesser fault is left out, and said in `omissions`."""
    record, said = decode(encoded, FACTS_KEY), [] if omissions is None else omissions

    def listed(key: str, what: str, parse: Callable[[Any], _Item], most: int) -> tuple[_Item, ...]:
        return _usable(record.get(key) or [], what, parse, most, said)

    try:
        parent_port_id = _optional_id(record.get("parent_port_id"), "parent port ID")
        return PortFacts(
            port_id=text.identifier(record["port_id"], "port ID"),
            project_id=text.token(record["project_id"], "project ID"),
            network_id=text.identifier(record["network_id"], "network ID"),
            mac=text.mac(record["mac"]),
            cidrs=usable_cidrs(record["cidrs"], parent_port_id is not None, said),
            device_id=str(record.get("device_id") or ""),
            origin=str(record.get("origin", "neutron")),
            admin_state_up=bool(record.get("admin_state_up", True)),
            mtu=parse_mtu(record.get("mtu")),
            unused_gateways=listed("unused_gateways", "gateways", _ipv4, MAX_ADDRESSES),
            channels=listed("channels", "channels", lambda each: text.token(each, "channel ID"), MAX_CHANNELS),
            trunk_id=_unless_wrong(record.get("trunk_id"), lambda each: text.identifier(each, "trunk ID"), said),
            subports=listed("subports", "subports", lambda each: _subport(each, said), MAX_SUBPORTS),
            parent_port_id=parent_port_id,
            network_policy=usable_overrides(record.get("network_policy") or {}, said),
            policy=usable_overrides(record.get("policy") or {}, said),
            awaits_policy=bool(record.get("awaits_policy")),
            network_is_foreign=bool(record.get("network_is_foreign")),
            arriving=bool(record.get("arriving")),
            created_at=made if isinstance(made := record.get("created_at"), int) and 0 < made < 2**40 else None,
        )
    except KeyError as error:
        raise InputError(f"{FACTS_KEY} lacks {error}") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{FACTS_KEY} is malformed: {text.shown(str(error))}") from None


def encode_channels(definitions: Mapping[str, Mapping[str, object]]) -> str:
    """Map each channel's ID to its "name", and its keys as in the channels file.

    There are no grants. A channel that is shared has "projects": ["*"], which opens it nowhere.
    """
    return encode({"channels": definitions})


def decode_channels(encoded: str) -> tuple[dict[str, Channel], dict[str, str]]:
    """Return the usable channels by ID, and why each of the others is not."""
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
            channel = parse_channel(name, keys, text.token(channel_id, "channel ID"))
            channels[channel_id] = replace(channel, shared=definition.get("projects") == [EVERYONE])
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


def encode_policy(overrides: Overrides) -> str:
    return encode({"policy": dict(overrides)})


def decode_policy(encoded: str | None, omissions: list[str]) -> Overrides:
    """What cannot be read is left out, and said in `omissions`."""
    try:
        return usable_overrides(decode(encoded, POLICY_KEY).get("policy"), omissions) if encoded else ()
    except InputError as error:
        omissions.append(str(error))
        return ()


def parse_cidrs(values: Iterable[object]) -> tuple[str, ...]:
    """Raise InputError unless all of them can be served."""
    cidrs: dict[str, None] = {}
    for value in values:
        cidrs[_cidr(value)] = None
        if len(cidrs) > MAX_ADDRESSES:
            raise InputError(f"the port has more than {MAX_ADDRESSES} addresses")
    return tuple(cidrs)


def usable_cidrs(values: Sequence[object], is_subport: bool, omissions: list[str]) -> tuple[str, ...]:
    return _usable(values, "addresses", _cidr, MAX_SUBPORT_ADDRESSES if is_subport else MAX_ADDRESSES, omissions)


def parse_mtu(value: object) -> int | None:
    """Return None for anything but a usable MTU: Neutron writes "" and "None" for an unknown one."""
    digits = str(value)
    usable = digits.isascii() and digits.isdigit() and len(digits) <= 5 and 68 <= int(digits) <= 65535
    return int(digits) if usable else None


def parse_vlan(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= 4094:
        raise InputError(f"VLAN {text.shown(value)} is not from 1 to 4094")
    return value


def _optional_id(value: object, what: str) -> str | None:
    return None if value is None else text.identifier(value, what)


def _cidr(value: object) -> str:
    if isinstance(value, str) and "%" not in value:
        with contextlib.suppress(ValueError):
            return str(ipaddress.ip_interface(value))
    raise InputError(f"{text.shown(value)} is not an IP address")


def _ipv4(value: object) -> str:
    try:
        return str(ipaddress.IPv4Address(str(value)))
    except ValueError:
        raise InputError(f"{text.shown(value)} is not an IPv4 address") from None


def _usable(values: object, what: str, parse: Callable[[Any], _Item], most: int, said: list[str]) -> tuple[_Item, ...]:
    if not isinstance(values, list | tuple):
        said.append(f"its {what} are not a list")
        return ()
    if len(values) > most:
        said.append(f"only the first {most} of its {len(values)} {what} are used")
    items, faults = {}, []
    for value in values[:most]:
        try:
            items[parse(value)] = True
        except InputError as error:
            faults.append(str(error))
    if faults:
        said.append(f"{len(faults)} of its {what} cannot be used: {faults[0]}")
    return tuple(items)


def _unless_wrong(value: object, parse: Callable[[Any], _Item], said: list[str]) -> _Item | None:
    try:
        return None if value is None else parse(value)
    except InputError as error:
        said.append(str(error))
        return None


def _subport(record: object, said: list[str]) -> SubportFacts:
    if not isinstance(record, dict):
        raise InputError("a subport is not an object")
    return SubportFacts(
        port_id=text.identifier(record.get("port_id"), "subport ID"),
        vlan=parse_vlan(record.get("vlan")),
        mac=_unless_wrong(record.get("mac"), text.mac, said),
        network_id=_unless_wrong(record.get("network_id"), lambda each: text.identifier(each, "network ID"), said),
        # The subport's own record says which of its addresses are left out.
        cidrs=None if record.get("cidrs") is None else usable_cidrs(record["cidrs"], True, []),
        mtu=parse_mtu(record.get("mtu")),
    )
