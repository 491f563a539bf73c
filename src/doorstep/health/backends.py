"""Read the health of Nova's and the channels' backends, as HAProxy and the responder see it."""

from collections.abc import Sequence

from msgspec.structs import replace

from doorstep.common.contracts import proxy
from doorstep.common.contracts.report import Backend, ChannelReport
from doorstep.common.contracts.table import Counters
from doorstep.common.model.channels import Endpoint

Statistics = Sequence[dict[str, str]]


def of_nova(statistics: Statistics) -> tuple[Backend, ...]:
    return tuple(map(_backend, nova_servers(statistics)))


def nova_errors(statistics: Statistics) -> int:
    """Count the requests to Nova that ended in anything but a document, since HAProxy's last reload."""
    columns = ("hrsp_3xx", "hrsp_4xx", "hrsp_5xx", "hrsp_other", "econ", "eresp", "cli_abrt", "wretr", "wredis")
    return sum(int(row.get(column) or 0) for row in nova_servers(statistics) for column in columns)


def nova_requests(statistics: Statistics) -> tuple[int, int]:
    """Count guests' requests for Nova, and then Doorstep's own, since HAProxy's last reload."""
    totals = {row["pxname"]: row for row in statistics if row["svname"] in ("FRONTEND", "BACKEND")}
    own = int(totals.get(proxy.FROM_PROBES, {}).get("req_tot") or 0)
    return int(totals.get(proxy.NOVA, {}).get("stot") or 0) - own, own


def of_channel(channel: ChannelReport, statistics: Statistics, counters: Counters | None) -> tuple[Backend, ...]:
    seen = [
        _backend(row) for row in statistics if row["pxname"] == channel.listener and row["addr"] and row["bck"] == "0"
    ]
    if channel.last_port:
        # HAProxy shows how far a backend's ports are from the channel's.
        places = [each.address.rpartition(":") for each in seen]
        seen = [
            replace(each, address=f"{host}:{channel.port + int(by)}")
            for each, (host, _, by) in zip(seen, places, strict=True)
        ]
    if counters and (relay := counters.udp.get(channel.listener)):
        detail = "refuses or ignores datagrams"
        seen += [Backend(str(Endpoint(*each.address)), up=each.up, detail=detail) for each in relay.backends]
    by_address = {each.address: each for each in seen}
    return tuple(replace(by_address.get(each.address, each), name=each.name) for each in channel.backends)


def are_all_down(backends: Sequence[Backend]) -> bool:
    return all(each.up is False for each in backends)


def describe(backends: Sequence[Backend]) -> str:
    states = {True: "up", False: "down", None: "unknown"}
    return ", ".join(
        f"{each.address} {states[each.up]}" + (f" ({each.detail})" if each.up is False else "") for each in backends
    )


def nova_servers(statistics: Statistics) -> Statistics:
    return [row for row in statistics if row["pxname"] == proxy.NOVA and row["svname"].startswith(proxy.NOVA)]


def is_up(row: dict[str, str]) -> bool:
    return row["status"].startswith(("UP", "no check"))


def _backend(row: dict[str, str]) -> Backend:
    return Backend(row["addr"], up=is_up(row), detail=row.get("last_chk") or row.get("check_desc") or row["status"])
