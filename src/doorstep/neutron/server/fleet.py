"""Compare the hosts' records with what the API says. This module does no I/O."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from doorstep.common.contracts import host_record
from doorstep.common.contracts.host_record import HostRecord, short
from doorstep.common.errors import InputError


class Sighting(NamedTuple):
    """Neutron knows this of one host."""

    host: str
    driver: str
    is_running: bool
    # This is None if the host reports nothing, and otherwise whatever it sent.
    record: object

    @property
    def name(self) -> str:
        """A host chooses its own name, too."""
        return host_record.printable(self.host)


@dataclass(frozen=True, slots=True)
class Wanted:
    digest: str
    has_channels: bool
    # Each network maps to its open channels. Both are short IDs.
    openings: Mapping[str, set[str]]

    @classmethod
    def of(cls, channels_record: str, has_channels: bool, opened: Mapping[str, Iterable[str]]) -> "Wanted":
        openings: dict[str, set[str]] = defaultdict(set)
        for network_id, channel_ids in opened.items():
            openings[short(network_id)].update(map(short, channel_ids))
        return cls(host_record.digest(channels_record), has_channels, openings)


def describe_host(seen: Sighting, wanted: Wanted) -> dict[str, Any]:
    shown: dict[str, Any] = {"host": seen.name, "driver": seen.driver, "state": "unreported", "version": None}
    shown |= {"troubles": [], "ports": None, "channels": None, "announces": [], "metadata_policy": "unsupported"}
    if seen.record is None:
        return shown
    try:
        record = host_record.decode(seen.record)
    except InputError as error:
        troubles = [{"code": "unreadable", "message": str(error)}]
        return shown | {"state": "unreadable", "troubles": troubles, "metadata_policy": "unknown"}
    is_behind = not _has_definitions(record, wanted) or _differences(record, wanted)
    return shown | {
        "state": "stopped" if not seen.is_running else "healthy" if record.healthy else "unhealthy",
        "version": record.release,
        "troubles": [{"code": code, "message": message} for code, message in record.troubles.items()],
        "ports": record.ports,
        "channels": "behind" if is_behind else "unknown" if record.openings is None else "current",
        "announces": list(record.announces),
        "metadata_policy": "enforced",
    }


def describe_channel(channel_id: str, sightings: Iterable[Sighting], wanted: Wanted) -> dict[str, Any]:
    """Hosts with no readable record are not counted."""
    key, in_force, pending, failing = short(channel_id), 0, [], []
    for seen in sightings:
        try:
            record = host_record.decode(seen.record)
        except InputError:
            continue
        is_unsure = record.openings is None and not seen.is_running
        is_behind = is_unsure or not _has_definitions(record, wanted) or key in _differences(record, wanted)
        if key in record.failing and (seen.is_running or not is_behind):
            failing.append({"host": seen.name, "reason": record.failing[key] or "see `doorstep status` there"})
        elif is_behind:
            reason = "it has not applied the last change" if seen.is_running else "its agent is stopped"
            pending.append({"host": seen.name, "reason": reason})
        else:
            in_force += 1
    return {"id": channel_id, "in_force": in_force, "pending": pending, "failing": failing}


def _has_definitions(record: HostRecord, wanted: Wanted) -> bool:
    if record.channels is None:
        # An ML2/OVS host fetches the channels only once it has a port.
        return record.openings == {} or not wanted.has_channels
    return record.channels == wanted.digest


def _differences(record: HostRecord, wanted: Wanted) -> set[str]:
    """Return the channels that are open on a local network only for the host, or only in the API."""
    differences: set[str] = set()
    for channels, networks in (record.openings or {}).items():
        applied = set(channels.split())
        for network in networks.split():
            differences |= applied.symmetric_difference(wanted.openings.get(network, ()))
    return differences
