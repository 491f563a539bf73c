"""Define what a host tells Neutron about itself, for the fleet view.

| Driver | The record is in                | The agent is running while                       |
|--------|---------------------------------|--------------------------------------------------|
| ovn    | Chassis_Private.external_ids    | it copies SB_Global.nb_cfg to ANSWER_KEY there   |
| ovs    | br-doorstep's external_ids      | it holds AGENT_ADDRESS                           |

On ML2/OVS the L2 extension adds {"running": bool, "record": text, "policies": true} to the OVS agent's report.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from doorstep.common.contracts import records
from doorstep.common.errors import InputError

HOST_KEY = "doorstep:host"
# This is devices.BRIDGE, whose module needs a library that Neutron lacks.
HOST_BRIDGE = "br-doorstep"
ANSWER_KEY = "doorstep:nb_cfg"
# The agent leaves this under ANSWER_KEY when it stops.
STOPPED = "stopped"
# This abstract socket is seen from every container on the host's network, and closes with its process.
AGENT_ADDRESS = "\0doorstep-agent"
CONFIGURATION_KEY = "doorstep"
# An extension that passes metadata policies on says so under this key.
POLICIES_KEY = "policies"
PORT_STATES = ("ready", "pending", "skipped")

# Neutron stores an agent's whole report in 4,095 characters.
MAX_CHARACTERS = 2400
_MESSAGE_CHARACTERS = 240
_FEWEST_FAILING = 20


@dataclass(frozen=True, slots=True)
class HostRecord:
    release: str
    healthy: bool
    # Each trouble's code maps to its message.
    troubles: Mapping[str, str]
    ports: Mapping[str, int]
    # This is the digest of the API's channels as the host has applied them.
    channels: str | None
    # Each API channel that it cannot serve, by short ID, maps to the cause.
    failing: Mapping[str, str]
    # Each set of open channels maps to the local networks that have it. Both are short IDs, joined by spaces.
    # This is None if it does not fit.
    openings: Mapping[str, str] | None
    # The agent enforces metadata policies. An older one does not say.
    policies: bool = False


def short(identifier: str) -> str:
    return identifier[:8]


def digest(channels_record: str) -> str:
    return hashlib.sha256(channels_record.encode()).hexdigest()[:16]


def encode(record: HostRecord) -> str:
    """Leave out as little as makes it fit."""
    for each in _ever_shorter(record):
        encoded = records.encode({name: getattr(each, name) for name in HostRecord.__slots__})
        if len(encoded) <= MAX_CHARACTERS:
            break
    return encoded


def _ever_shorter(record: HostRecord) -> Iterator[HostRecord]:
    for length in (_MESSAGE_CHARACTERS, 60, 0):
        troubles, failing = ({k: v[:length] for k, v in each.items()} for each in (record.troubles, record.failing))
        yield (record := replace(record, troubles=troubles, failing=failing))
        if length != _MESSAGE_CHARACTERS:
            yield replace(record, openings=None)
    # Without a digest, the channels that are left out count as pending.
    yield replace(record, openings=None, channels=None, failing=dict([*record.failing.items()][:_FEWEST_FAILING]))


def decode(encoded: object) -> HostRecord:
    """A host may be broken or hostile, so nothing in its record is trusted."""
    if not isinstance(encoded, str) or len(encoded) > 2 * MAX_CHARACTERS:
        raise InputError(f"{HOST_KEY} is not a text of a usual length")
    record = records.decode(encoded, HOST_KEY)
    ports = _field(record, "ports", dict)
    if not all(type(ports.get(state)) is int and 0 <= ports[state] < 2**31 for state in PORT_STATES):
        raise InputError(f"{HOST_KEY} has no usable ports")
    return HostRecord(
        release=printable(_field(record, "release", str)),
        healthy=_field(record, "healthy", bool),
        troubles=_texts(record, "troubles"),
        ports={state: ports[state] for state in PORT_STATES},
        channels=None if record.get("channels") is None else _field(record, "channels", str),
        failing=_texts(record, "failing"),
        openings=None if record.get("openings") is None else _texts(record, "openings"),
        policies="policies" in record and _field(record, "policies", bool),
    )


def _field(record: Mapping[str, Any], name: str, kind: type) -> Any:
    if not isinstance(record.get(name), kind):
        raise InputError(f"{HOST_KEY} has no usable {name}")
    return record[name]


def _texts(record: Mapping[str, Any], name: str) -> dict[str, str]:
    texts = _field(record, name, dict)
    if not all(isinstance(each, str) for each in texts.values()):
        raise InputError(f"{HOST_KEY} has no usable {name}")
    return {printable(key): printable(each) for key, each in texts.items()}


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]
