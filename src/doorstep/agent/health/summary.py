"""Sum an examination up as the host's record for the fleet view. No I/O."""

import contextlib
from collections import defaultdict
from functools import lru_cache

from doorstep import __version__
from doorstep.agent.plan.host import Plan
from doorstep.agent.report import Progress
from doorstep.common.contracts import host_record, records
from doorstep.common.contracts.host_record import HostRecord, short
from doorstep.common.contracts.report import Status
from doorstep.common.errors import InputError


def summarise(status: Status, progress: Progress) -> HostRecord:
    outcome, channels = progress.outcome, progress.api_channels
    return HostRecord(
        release=__version__,
        healthy=status.healthy,
        troubles={each.code: each.message for each in reversed(status.troubles)},
        ports=status.port_counts,
        # After a step that failed, the host may still be serving the channels that it had before.
        channels=host_record.digest(channels) if channels and not outcome.troubles else None,
        failing=_failing(status, channels) if channels else {},
        openings=_openings(outcome.plan) if outcome.plan and not outcome.troubles else None,
        announces=tuple(sorted({each.announces for each in status.channels if each.announces})),
    )


def _failing(status: Status, channels: str) -> dict[str, str]:
    causes = {each.subject: each.message for each in status.troubles if each.subject}
    dns_names = {each.name: each.names for each in status.channels if each.source == "api"}
    return {
        short(channel_id): causes[subject]
        for channel_id, name in (_names(channels).items() if causes else ())
        for subject in (*dns_names.get(name, ()), name, channel_id)
        if subject in causes
    }


@lru_cache(1)
def _names(channels: str) -> dict[str, str]:
    with contextlib.suppress(InputError, KeyError, TypeError, AttributeError):
        return {key: str(each["name"]) for key, each in records.decode(channels, "")["channels"].items()}
    return {}


def _openings(plan: Plan) -> dict[str, str]:
    networks = defaultdict(set)
    for each in plan.ports.values():
        networks[" ".join(sorted(map(short, each.port.api_channels)))].add(short(each.port.network_id))
    return {channels: " ".join(sorted(each)) for channels, each in networks.items()}
