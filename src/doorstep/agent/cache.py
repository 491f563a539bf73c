"""This is the one cache. Every pass goes over all ports, but works out again only those whose inputs changed."""

from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class PortCache:
    """It keeps a pure function's last result for each port, so it cannot change what a pass gives."""

    def __init__(self) -> None:
        self._last_pass: dict[object, tuple[object, Any]] = {}
        self._this_pass: dict[object, tuple[object, Any]] = {}

    def get(self, port: str, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        key = port, function
        entry = self._last_pass.get(key)
        if entry is None or entry[0] != arguments:
            entry = arguments, function(*arguments)
        self._this_pass[key] = entry
        result: Result = entry[1]
        return result

    def end_pass(self) -> None:
        """Forget all that this pass did not ask for."""
        self._last_pass, self._this_pass = self._this_pass, {}
