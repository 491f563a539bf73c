"""Find the difference between what the host has and what it should have."""

from collections.abc import Mapping
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def difference(before: Mapping[Key, Value], after: Mapping[Key, Value]) -> tuple[dict[Key, Value], dict[Key, Value]]:
    """Return the entries that differ, as they were and as they are. No value may be None."""
    if before is after:
        return {}, {}
    old = {key: value for key, value in before.items() if (now := after.get(key)) is not value and now != value}
    return old, {key: value for key, value in after.items() if key in old or key not in before}


def edits(before: Mapping[Key, Value], after: Mapping[Key, Value]) -> dict[Key, Value | None]:
    """Return the new value of each entry that differs, and None for each that has gone."""
    old, new = difference(before, after)
    return {**dict.fromkeys(old), **new}
