"""This is the one cache. Every pass goes over all ports, but works out again only those whose inputs changed."""

from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

from msgspec import Struct

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class _Entry(Struct):
    arguments: object
    result: Any
    last_pass: int = 0


class PortCache:
    """It keeps a pure function's last result for each port, so it cannot change what a pass gives."""

    def __init__(self) -> None:
        self._entries: dict[object, _Entry] = {}
        self._pass = 0

    def get(self, port: str, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        entry = self._entries.get((port, function))
        if entry is None or entry.arguments != arguments:
            entry = self._entries[port, function] = _Entry(arguments, function(*arguments))
        entry.last_pass = self._pass
        result: Result = entry.result
        return result

    def end_pass(self) -> None:
        """Forget all that this pass did not ask for."""
        for key in [key for key, entry in self._entries.items() if entry.last_pass != self._pass]:
            del self._entries[key]
        self._pass += 1
