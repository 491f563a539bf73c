"""Turn a channel's row into its definition, and refuse channels that one network cannot have together."""

from collections.abc import Iterable
from typing import Any

from doorstep.common.contracts import records
from doorstep.common.model import clashes
from doorstep.common.model.channel_parser import parse_channel
from doorstep.common.model.channels import Channel
from doorstep.neutron.server import refusals


def of_row(row: Any) -> dict[str, Any]:
    settings = records.decode(row.settings, f"channel {row.id}")["settings"]
    return {"name": row.name, "protocol": row.protocol, "port": row.port, **settings}


def parsed(row: Any) -> Channel:
    keys = of_row(row)
    return parse_channel(keys.pop("name"), keys, row.id)


def refuse_clashes(channels: Iterable[Channel], where: str) -> None:
    if found := clashes.first_clash(clashes.sharing_a_port(list(channels))):
        later, earlier, wanted = found
        raise refusals.ChannelsClash(one=earlier.name, other=later.name, wanted=wanted, where=where)
