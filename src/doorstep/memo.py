"""Keeps the cost of recomputing everything in line with what changed."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class Memo(Generic[*Arguments, Result]):
    """A pure function's last result for each key. A key not asked for in a whole round is forgotten.

    Equal arguments give the very same object back, so later stages compare by identity.
    """

    def __init__(self, function: Callable[[*Arguments], Result]) -> None:
        self._function = function
        self._last: dict[Hashable, tuple[tuple[*Arguments], Result]] = {}
        self._current: dict[Hashable, tuple[tuple[*Arguments], Result]] = {}

    def __call__(self, key: Hashable, *arguments: *Arguments) -> Result:
        entry = self._last.get(key)
        if entry is None or entry[0] != arguments:
            entry = arguments, self._function(*arguments)
        self._current[key] = entry
        return entry[1]

    def end_round(self) -> None:
        self._last, self._current = self._current, {}
