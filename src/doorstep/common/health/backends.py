"""The health of Nova's and the channels' backends, as HAProxy and the responder see it."""

from collections.abc import Sequence

from doorstep.common.contracts.table import Json
from doorstep.common.model.channels import Endpoint

Statistics = Sequence[dict[str, str]]


def of_nova(statistics: Statistics) -> list[Json]:
    return [_server(row) for row in statistics if row["pxname"] == "nova" and row["svname"].startswith("nova")]


def of_channel(channel: Json, statistics: Statistics, counters: Json) -> list[Json]:
    """`up` is None for a backend that nothing reports on."""
    listener = channel["listener"]
    rows = [_server(row) for row in statistics if row["pxname"] == listener and row["svname"].startswith("backend")]
    seen = {row["address"]: row for row in rows}
    for each in counters.get("udp", {}).get(listener, {}).get("backends", ()):
        seen[str(Endpoint(*each["address"]))] = {"up": each["up"], "detail": "refuses or ignores datagrams"}
    return [{"up": None, **each, **seen.get(each["address"], {})} for each in channel["backends"]]


def are_all_down(backends: Sequence[Json]) -> bool:
    return all(each["up"] is False for each in backends)


def describe(backends: Sequence[Json]) -> str:
    states = {True: "up", False: "down", None: "unknown"}
    return ", ".join(
        f"{each['address']} {states[each.get('up')]}" + (f" ({each['detail']})" if each.get("up") is False else "")
        for each in backends
    )


def _server(row: dict[str, str]) -> Json:
    detail = row.get("last_chk") or row.get("check_desc") or row["status"]
    return {"address": row["addr"], "up": row["status"].startswith(("UP", "no check")), "detail": detail}
