"""Keeps the cost of a pass in line with what changed.

Each stage gives the very same object back for what is unchanged, so the next finds changes by identity.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import compress
from operator import is_not
from typing import Generic, TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Key = TypeVar("Key")
Value = TypeVar("Value")


def changed_keys(before: Mapping[Key, object], after: Mapping[Key, object]) -> set[Key]:
    """Those that came, went, or have another object. No value may be None."""
    if before is after:
        return set()
    changed = set(compress(after, map(is_not, after.values(), map(before.get, after))))
    if len(before) + sum(key not in before for key in changed) != len(after):
        changed |= before.keys() - after.keys()
    return changed


def patched(base: Mapping[Key, Value], stale: Iterable[Key], fresh: Mapping[Key, Value]) -> Mapping[Key, Value]:
    """`base` without the stale keys, and with the fresh entries. Whatever is equal stays the same object."""
    gone = [key for key in stale if key in base and key not in fresh]
    come = {key: value for key, value in fresh.items() if (old := base.get(key)) is not value and old != value}
    if not gone and not come:
        return base
    result = {**base, **come}
    for key in gone:
        result.pop(key, None)
    return result


class Memo(Generic[*Arguments, Value]):
    """A pure function's last result for each key."""

    def __init__(self, function: Callable[[*Arguments], Value]) -> None:
        self._function = function
        self._entries: dict[Hashable, tuple[tuple[*Arguments], Value]] = {}
        self._asked: set[Hashable] = set()

    def __call__(self, key: Hashable, *arguments: *Arguments) -> Value:
        entry = self._entries.get(key)
        if entry is None or entry[0] != arguments:
            entry = self._entries[key] = arguments, self._function(*arguments)
        self._asked.add(key)
        return entry[1]

    def end_round(self, among: Iterable[Hashable] | None = None) -> None:
        """Forget the keys, of these or of all, that were not asked for in this round."""
        for key in set(self._entries if among is None else among) - self._asked:
            self._entries.pop(key, None)
        self._asked = set()


class Ties:
    """Which members must be worked out together: those that share a tie, directly or through others."""

    def __init__(self) -> None:
        self._ties: dict[str, Sequence[Hashable]] = {}
        self._members: dict[Hashable, set[str]] = {}

    def retie(self, changes: Mapping[str, Sequence[Hashable]]) -> list[str]:
        """Set these members' ties, none for one that left. Returns them, and all that are or were tied to them."""
        pending: list[Hashable] = []
        for member, ties in changes.items():
            for tie in set(self._ties.pop(member, ())):
                self._members[tie].remove(member)
                if not self._members[tie]:
                    del self._members[tie]
                pending.append(tie)
            for tie in ties:
                self._ties[member] = ties
                self._members.setdefault(tie, set()).add(member)
                pending.append(tie)
        affected, followed = set(changes), set()
        while pending:
            if (tie := pending.pop()) not in followed:
                followed.add(tie)
                for member in self._members.get(tie, set()) - affected:
                    affected.add(member)
                    pending += self._ties[member]
        return sorted(affected)
