"""Define what a host tells Neutron about itself, for the fleet view.

| Driver | The record is in                | The agent is running while                       |
|--------|---------------------------------|--------------------------------------------------|
| ovn    | Chassis_Private.external_ids    | it copies SB_Global.nb_cfg to ANSWER_KEY there   |
| ovs    | br-doorstep's external_ids      | it holds AGENT_ADDRESS                           |

On ML2/OVS the L2 extension adds {"running": bool, "record": text} to the OVS agent's report.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated

import msgspec

from doorstep.common.contracts import records
from doorstep.common.errors import InputError

HOST_KEY = "doorstep:host"
ANSWER_KEY = "doorstep:nb_cfg"
# The agent leaves this under ANSWER_KEY when it stops.
STOPPED = "stopped"
# This abstract socket is seen from every container on the host's network, and closes with its process.
AGENT_ADDRESS = "\0doorstep-agent"
CONFIGURATION_KEY = "doorstep"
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
    ports: Mapping[str, Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
    # This is the digest of the API's channels as the host has applied them.
    channels: str | None
    # Each API channel that it cannot serve, by short ID, maps to the cause.
    failing: Mapping[str, str]
    # Each set of open channels maps to the local networks that have it. Both are short IDs, joined by spaces.
    # This is None if it does not fit.
    openings: Mapping[str, str] | None
    # Its channels are announced to guests as these.
    announces: tuple[str, ...] = ()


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
    try:
        record = msgspec.convert(records.decode(encoded, HOST_KEY), HostRecord)
        ports = {state: record.ports[state] for state in PORT_STATES}
    except (msgspec.ValidationError, KeyError, UnicodeError) as error:
        raise InputError(f"{HOST_KEY} is not usable: {printable(str(error))}") from None
    troubles, failing = (
        {printable(k): printable(v) for k, v in each.items()} for each in (record.troubles, record.failing)
    )
    release, announces = printable(record.release), tuple(map(printable, record.announces))
    return replace(record, release=release, troubles=troubles, ports=ports, failing=failing, announces=announces)


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]
