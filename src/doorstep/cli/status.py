"""Run `doorstep status`."""

import argparse
from collections import Counter

from doorstep.cli import output
from doorstep.common.config.loader import ConfigSource
from doorstep.common.contracts.grants import grants_for
from doorstep.common.contracts.report import ChannelReport, Status
from doorstep.health import backends, examination


def run(source: ConfigSource, arguments: argparse.Namespace) -> int:
    examine = examination.examine_locally if arguments.local else examination.examine
    status = examine(source.load())
    if arguments.json:
        output.show_json(status)
    else:
        _show(status)
    return 0 if status.healthy else 1


def _show(status: Status) -> None:
    ports = status.ports
    verdict = "Healthy" if status.healthy else "Not healthy"
    driver = f", driver {status.driver}" if status.driver else ""
    output.say(f"{verdict}: {sum(port.ready for port in ports)} of {len(ports)} ports served{driver}")
    for trouble in status.troubles:
        output.say(f"  {trouble.code}: {trouble.message}")
    if status.nova:
        output.say(f"Nova: {backends.describe(status.nova)}")
    addresses = {port.port_id: " ".join(port.addresses) for port in status.planned}
    served = {port.port_id: "; ".join(("ready", *port.omissions)) for port in status.planned}
    _table(
        ["PORT", "INSTANCE", "ADDRESSES", "STATE"],
        [
            [port.port_id, port.instance_id, addresses.get(port.port_id), port.reason or served[port.port_id]]
            for port in sorted(ports, key=lambda port: port.ready, reverse=True)
        ],
    )
    _table(
        ["NETWORK", "ATTACHMENT", "SERVED"],
        [[each.network_id, each.attachment, f"{each.ready} of {each.ports}"] for each in status.networks],
    )
    users = Counter(grant.removeprefix("/") for port in status.planned for grant in grants_for("", port))
    _table(["CHANNEL", "LISTENS", "FROM", "PORTS", "BACKENDS"], [_channel_row(each, users) for each in status.channels])


def _channel_row(channel: ChannelReport, users: Counter[str]) -> list[object]:
    """`users` counts the ports that each grant would open a channel to, by the grant without its listener."""
    ports = sum(users[grant.partition("/")[2]] for grant in channel.grants)
    ports_text = f"{channel.port}-{channel.last_port}" if channel.last_port else str(channel.port)
    announced = channel.announces and f"(announced as {channel.announces})"
    return [
        channel.name,
        " ".join(
            filter(
                None, ("inbound" if channel.callers else channel.protocol, ports_text, *channel.served_names, announced)
            )
        ),
        channel.source,
        ports,
        backends.describe(channel.backends),
    ]


def _table(headings: list[str], rows: list[list[object]]) -> None:
    if rows:
        output.say()
        output.show_table(headings, rows)
