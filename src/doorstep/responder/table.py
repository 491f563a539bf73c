"""Keep the responder's copy of what the agent has told it."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import msgspec

from doorstep.common.contracts.grants import is_granted
from doorstep.common.contracts.table import ChannelEntry, GuestEntry, ResponderSettings, TrunksDocument, Update

Entry = TypeVar("Entry")
# A request that waits for this topic is woken when any channel or grant changes.
CHANNELS = "channels"


class LiveTable:
    """It starts from the first update of the agent's file, which has all the settings."""

    def __init__(self, first: Update) -> None:
        self.settings = msgspec.convert(first.settings, ResponderSettings)
        self.guests: dict[str, GuestEntry] = {}
        self.trunks: dict[str, TrunksDocument] = {}
        self.channels: dict[str, ChannelEntry] = {}
        self.grants: dict[str, str] = {}
        # Each slot maps to the key of its guest, and the guest's address.
        self.slots: dict[int, tuple[str, str]] = {}
        # Each port maps to the key of its VM's share.
        self.shares: dict[str, str] = {}
        # Each port maps to its guest's key.
        self.keys: dict[str, str] = {}
        self.observers: list[Callable[[], None]] = []
        self._waiting: dict[str, set[asyncio.Future[None]]] = defaultdict(set)
        self.apply(first)

    @classmethod
    def load(cls, lines: list[bytes]) -> "LiveTable | None":
        """Take the updates up to the first that is torn or corrupt. The agent will send the rest."""
        table = None
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            for update in map(Update.decode, lines):
                if table is None:
                    table = cls(update)
                else:
                    table.apply(update)
        return table

    def apply(self, update: Update) -> None:
        if update.settings:
            self.settings = msgspec.convert(msgspec.structs.asdict(self.settings) | update.settings, ResponderSettings)
        former = _edit(self.guests, update.guests, update.reset)
        for old in filter(None, former.values()):
            self.shares.pop(old.port_id, None)
            self.keys.pop(old.port_id, None)
            for slot, _ in old.slots:
                self.slots.pop(slot, None)
        for key in former.keys() & self.guests.keys():
            self.shares[self.guests[key].port_id] = self.share_of(key)
            self.keys[self.guests[key].port_id] = key
            self.slots |= {slot: (key, address) for slot, address in self.guests[key].slots}
        topics = {*former, *_edit(self.trunks, update.trunks, update.reset)}
        if _edit(self.channels, update.channels, update.reset) | _edit(self.grants, update.grants, update.reset):
            topics.add(CHANNELS)
        for topic in topics:
            self.wake(topic)
        for observer in self.observers if topics else ():
            observer()

    def has_kms(self, guest: GuestEntry) -> bool:
        announced = (listener for listener, each in self.channels.items() if each.announces == "kms")
        return any(is_granted(self.grants, listener, guest) for listener in announced)

    def share_of(self, key: str) -> str:
        """A table that the first release wrote has no shares, and there each port has its own."""
        return self.guests[key].share or key

    def wake(self, topic: str) -> None:
        for future in self._waiting.get(topic, ()):
            if not future.done():
                future.set_result(None)

    async def change_in(self, topics: Iterable[str], timeout: float) -> None:
        """Wait for a change in a guest or in a VM's trunks, each named by its key, or in CHANNELS."""
        future = asyncio.get_running_loop().create_future()
        watched = set(topics)
        for topic in watched:
            self._waiting[topic].add(future)
        try:
            await asyncio.wait([future], timeout=timeout)
        finally:
            for topic in watched:
                self._waiting[topic].discard(future)
                if not self._waiting[topic]:
                    del self._waiting[topic]


def _edit(section: dict[str, Entry], edits: Mapping[str, Entry | None], reset: bool) -> dict[str, Entry | None]:
    """Apply the edits, and return the former value of each entry that changed."""
    wanted = {**dict.fromkeys(section if reset else ()), **edits}
    former = {key: section.get(key) for key, value in wanted.items() if section.get(key) != value}
    for key in former:
        if (value := wanted[key]) is None:
            del section[key]
        else:
            section[key] = value
    return former
