"""Keeps the cost of a pass in line with what changed.

Each stage gives the very same object back for what is unchanged, so the next finds changes by identity.
No mapping here is ever altered, and no value in one is None.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import compress, count
from operator import is_not
from typing import Generic, TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Key = TypeVar("Key")
Value = TypeVar("Value")
Source = TypeVar("Source")

# A reader that is further behind than this compares every entry.
_PATCHES_REMEMBERED = 8
_serials = count()


class _Patched(dict[Key, Value]):
    __slots__ = ("patches", "serial")
    serial: int
    # Newest first: the serial of the mapping that was patched, and the keys that were touched.
    patches: tuple[tuple[int, Sequence[Key]], ...]


def changed_keys(before: Mapping[Key, object], after: Mapping[Key, object]) -> set[Key]:
    """Those that came, went, or have another object."""
    if before is after:
        return set()
    if isinstance(before, _Patched) and isinstance(after, _Patched):
        touched: list[Key] = []
        for serial, keys in after.patches:
            touched += keys
            if serial == before.serial:
                return {key for key in touched if before.get(key) is not after.get(key)}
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
    result = _Patched(base)
    result.update(come)
    for key in gone:
        result.pop(key, None)
    result.serial, result.patches = next(_serials), ()
    if isinstance(base, _Patched):
        result.patches = ((base.serial, [*gone, *come]), *base.patches[: _PATCHES_REMEMBERED - 1])
    return result


class Follower(Generic[Value]):
    """Tells what has happened to a mapping since the last look."""

    def __init__(self) -> None:
        self._last: Mapping[str, Value] = {}

    def changes(self, latest: Mapping[str, Value]) -> tuple[dict[str, Value], dict[str, Value]]:
        """The entries that differ, as they were and as they are."""
        earlier, self._last = self._last, latest
        keys = changed_keys(earlier, latest)
        gone, come = ({key: each[key] for key in keys if key in each} for each in (earlier, latest))
        return gone, come


class Gathered(Generic[Source, Value]):
    """One mapping of the entries that another's values give. No two values may give one key."""

    def __init__(self, entries_of: Callable[[Source], Mapping[str, Value]]) -> None:
        self._entries_of = entries_of
        self._sources = Follower[Source]()
        self._entries: Mapping[str, Value] = {}

    def follow(self, sources: Mapping[str, Source]) -> Mapping[str, Value]:
        gone, come = self._sources.changes(sources)
        stale = [key for each in gone.values() for key in self._entries_of(each)]
        fresh = {key: value for each in come.values() for key, value in self._entries_of(each).items()}
        self._entries = patched(self._entries, stale, fresh)
        return self._entries


class Distinct(Generic[Source, Value]):
    """The set of the items that a mapping's values give."""

    def __init__(self, items_of: Callable[[Source], Iterable[Value]]) -> None:
        self._items_of = items_of
        self._sources = Follower[Source]()
        self._counts = Counter[Value]()
        self._items = frozenset[Value]()

    def follow(self, sources: Mapping[str, Source]) -> frozenset[Value]:
        changes = self._sources.changes(sources)
        gone, come = ([item for each in side.values() for item in self._items_of(each)] for side in changes)
        self._counts.update(come)
        self._counts.subtract(gone)
        emptied = {item for item in gone if not self._counts[item]}
        for item in emptied:
            del self._counts[item]
        if emptied or not self._items.issuperset(come):
            self._items = frozenset(self._counts)
        return self._items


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
