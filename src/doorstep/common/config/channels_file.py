"""Parse `channels_file`, which is TOML with one [channels.NAME] table for each channel."""

from pathlib import Path

from doorstep.common.config import files
from doorstep.common.errors import InputError
from doorstep.common.model import clashes, text, toml
from doorstep.common.model.channel_parser import MAX_CHANNELS, MAX_PORTS, ChannelError, parse_channel
from doorstep.common.model.channels import Channel

MAX_BYTES = 4 * 2**20


class EmptyFileError(InputError):
    """The file has no table at all, which is also how a file looks just after a writer has truncated it."""


def load(path: Path) -> tuple[bytes, tuple[Channel, ...]]:
    data = files.read(path, MAX_BYTES)
    try:
        return data, parse_channels_file(data)
    except InputError as error:
        error.args = (f"{path}: {error}",)
        raise


def parse_channels_file(data: bytes) -> tuple[Channel, ...]:
    """Return all of the file's channels or raise an error, since a file is never taken in part."""
    if len(data) > MAX_BYTES:
        raise InputError(f"the file is larger than {MAX_BYTES // 2**20} MiB")
    document = toml.parse(data)
    if not document:
        raise EmptyFileError("the file is empty; to close every channel, leave the one line [channels]")
    tables: list[tuple[str, object]] = []
    for key, value in document.items():
        if key.strip().lower() != "channels" or not isinstance(value, dict):
            raise InputError(f"{text.shown(key)} is not expected; write each channel as [channels.NAME]")
        tables += value.items()
    if len(tables) > MAX_CHANNELS:
        raise InputError(f"{len(tables)} channels are defined; the limit is {MAX_CHANNELS}")
    channels: dict[str, Channel] = {}
    for name, table in tables:
        if not isinstance(table, dict):
            raise InputError(f"{text.shown(name)} is not a table; write each channel as [channels.NAME]")
        if name.strip() in channels:
            raise InputError(f"channel {text.shown(name)} is given twice")
        channels[name.strip()] = parse_channel(name.strip(), table)
    if len({socket for each in channels.values() for socket in each.sockets}) > MAX_PORTS:
        raise InputError(f"the channels have more than {MAX_PORTS} ports together")
    for channel, other, wanted in clashes.in_file(list(channels.values())):
        raise ChannelError(channel.name, "port", f"{wanted} is taken by channel {other.name!r}, for the same guests")
    return tuple(channels.values())
