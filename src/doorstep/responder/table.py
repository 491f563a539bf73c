"""The responder's copy of what the agent has told it."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Callable, Iterable

from doorstep.common.contracts import table
from doorstep.common.contracts.table import Json


class Table:
    def __init__(self) -> None:
        self.sections: dict[str, Json] = {name: {} for name in table.SECTIONS}
        # Slot to the key of its guest, and the guest's address.
        self.slots: dict[int, tuple[str, str]] = {}
        self.observers: list[Callable[[], None]] = []
        self._waiting: dict[str, set[asyncio.Future[None]]] = defaultdict(set)

    @property
    def settings(self) -> Json:
        return self.sections[table.SETTINGS]

    def guest(self, key: str) -> Json | None:
        return self.sections[table.GUESTS].get(key)

    def is_open(self, listener: str, guest: Json) -> bool:
        grants = self.sections[table.GRANTS]
        own = table.grant_to(listener, guest["network_id"], guest["project_id"])
        return table.grant_to_all(listener) in grants or own in grants

    def load(self, lines: Iterable[bytes]) -> None:
        """Takes the updates up to the first that is torn or corrupt. The agent will send the rest."""
        try:
            for line in lines:
                self.apply(json.loads(line))
        except (ValueError, TypeError, AttributeError, KeyError):
            return

    def apply(self, update: Json) -> None:
        topics: set[str] = set()
        for name, section in self.sections.items():
            changes = dict.fromkeys(section) if update.get("reset") else {}
            for key, value in {**changes, **update.get(name, {})}.items():
                if section.get(key) != value:
                    if name == table.GUESTS:
                        self._index(key, section.get(key), value)
                    if value is None:
                        del section[key]
                    else:
                        section[key] = value
                    topics.add(key if name in (table.GUESTS, table.TRUNKS) else name)
        for topic in topics:
            self.wake(topic)
        if topics:
            for observer in self.observers:
                observer()

    def wake(self, topic: str) -> None:
        for future in self._waiting.get(topic, ()):
            if not future.done():
                future.set_result(None)

    async def change_in(self, topics: Iterable[str], timeout: float) -> None:
        """A topic is a guest's key, a machine, or the name of any other section."""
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

    def _index(self, key: str, old: Json | None, new: Json | None) -> None:
        for slot, _ in old["slots"] if old else ():
            if self.slots.get(slot, ("",))[0] == key:
                del self.slots[slot]
        for slot, address in new["slots"] if new else ():
            self.slots[slot] = key, address
