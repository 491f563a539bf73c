"""Tell the troubles that last from those that every start, repair and plug passes through."""

import time
from collections.abc import Hashable, Mapping
from typing import TypeVar

from doorstep.common.contracts.troubles import Code, grace_seconds

Key = TypeVar("Key", bound=Hashable)


class Tracker:
    def __init__(self) -> None:
        # Each finder has its own entry, and replaces it whole, so threads need no lock.
        self._since: dict[str, Mapping[Hashable, float]] = {}

    def lasting(self, finder: str, present: Mapping[Key, Code | None]) -> list[Key]:
        """Take all that one finder sees now, each with its code. Return those that have outlasted their grace."""
        now, known = time.monotonic(), self._since.get(finder, {})
        since = self._since[finder] = {key: known.get(key, now) for key in present}
        return [key for key, code in present.items() if now - since[key] >= grace_seconds(code)]
