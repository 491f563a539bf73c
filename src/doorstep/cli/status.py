"""doorstep status"""

import argparse

from doorstep.cli import output
from doorstep.common.config.loader import ConfigSource
from doorstep.common.contracts.table import Json
from doorstep.common.health import backends, examination


def run(source: ConfigSource, arguments: argparse.Namespace) -> int:
    report = examination.examine(source.load())
    if arguments.json:
        output.show_json(report)
    else:
        _show(report)
    return 0 if report["healthy"] else 1


def _show(report: Json) -> None:
    ports = report["ports"]
    verdict = "Healthy" if report["healthy"] else "Not healthy"
    driver = f", driver {report['driver']}" if report["driver"] else ""
    output.say(f"{verdict}: {sum(port['ready'] for port in ports)} of {len(ports)} ports served{driver}")
    for trouble in report["troubles"]:
        output.say(f"  {trouble['code']}: {trouble['message']}")
    if report["nova"]:
        output.say(f"Nova: {backends.describe(report['nova'])}")
    _table(
        ["PORT", "INSTANCE", "ADDRESSES", "STATE"],
        [
            [port["port_id"], port["instance_id"], " ".join(port.get("addresses", ())), port.get("reason", "ready")]
            for port in sorted(ports, key=lambda port: port["ready"], reverse=True)
        ],
    )
    _table(
        ["NETWORK", "ATTACHMENT", "SERVED"],
        [
            [each["network_id"], each["attachment"], f"{each['ready']} of {each['ports']}"]
            for each in report["networks"]
        ],
    )
    _table(
        ["CHANNEL", "LISTENS", "FROM", "PORTS", "BACKENDS"],
        [
            [
                each["name"],
                f"{each['protocol']} {each['port']}",
                each["source"],
                sum(each["name"] in port.get("channels", ()) for port in ports),
                backends.describe(each["backends"]),
            ]
            for each in report["channels"]
        ],
    )


def _table(headings: list[str], rows: list[list[object]]) -> None:
    if rows:
        output.say()
        output.show_table(headings, rows)
