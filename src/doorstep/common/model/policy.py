"""A metadata policy says which guards stand before a guest's metadata. Every way to set one is checked here."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields

from doorstep.common.errors import InputError
from doorstep.common.model import text

# Replies leave with this hop limit when nothing lowers it.
USUAL_HOP_LIMIT = 64
MAX_BOOT_SECONDS = 7 * 86400
TOKENS = ("optional", "required", "after_boot")
USER_DATA = ("always", "boot")
IDENTITY = ("off", "vm", "containers")

Value = bool | int | str
# A host, a network or a port sets these keys. They are sorted, so that equal settings compare equal.
Overrides = tuple[tuple[str, Value], ...]


@dataclass(frozen=True, slots=True)
class Policy:
    """With these defaults, a guest gets all that a stock agent would give it."""

    enabled: bool = True
    refuse_proxied: bool = False
    hop_limit: int = 0
    tokens: str = "optional"
    user_data: str = "always"
    boot_seconds: int = 900
    identity: str = "vm"


KEYS = tuple(each.name for each in fields(Policy))


_STRICTEST_FIRST: dict[str, tuple[Value, ...]] = {
    "enabled": (False, True),
    "refuse_proxied": (True, False),
    "hop_limit": (*range(1, USUAL_HOP_LIMIT + 1), 0),
    "tokens": ("required", "after_boot", "optional"),
    "user_data": ("boot", "always"),
    "identity": IDENTITY,
}


def looseness(key: str, value: Value) -> int:
    """Of two values of a key, the stricter has the lower number."""
    return int(value) if key == "boot_seconds" else _STRICTEST_FIRST[key].index(value)


def uses_boot_window(overrides: Overrides) -> bool:
    return ("user_data", "boot") in overrides or ("tokens", "after_boot") in overrides


def parse_keys(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({parse_key(each) for each in names if each.strip()}))


def written(value: Value) -> str:
    return str(value).lower()


def parse_overrides(given: object) -> Overrides:
    """Raise InputError, naming the key, for anything wrong. A key whose value is null is not set."""
    if not isinstance(given, Mapping):
        raise InputError(f"{text.shown(given)} is not an object of keys and values")
    return _parse_pairs(given.items())


def parse_assignments(words: Iterable[str]) -> Overrides:
    """Read KEY=VALUE words, which commas may also separate."""
    pairs = [each.partition("=") for word in words for each in word.split(",") if each.strip()]
    if bare := [key for key, sign, _ in pairs if not sign]:
        raise InputError(f"{text.shown(bare[0])} must be KEY=VALUE")
    return _parse_pairs((key, value) for key, _, value in pairs)


def usable_overrides(given: object, omissions: list[str]) -> Overrides:
    """Keep the keys that this release understands, and say in `omissions` what is left out."""
    if not isinstance(given, Mapping):
        omissions.append("a metadata policy is not an object, and is left out")
        return ()
    kept: dict[str, Value] = {}
    faults = []
    for pair in given.items():
        try:
            kept.update(_parse_pairs([pair]))
        except InputError as error:
            faults.append(f"part of a metadata policy is left out: {error}")
    omissions += faults[:1]
    return tuple(sorted(kept.items()))


def parse_aliases(names: Iterable[str]) -> tuple[str, ...]:
    """Return them as the guard compares them: in lower case, and with no final dot."""
    given = [each.strip() for each in names if each.strip()]
    return tuple(sorted({text.token(each, "host name").lower().removesuffix(".") for each in given}))


def parse_key(given: object) -> str:
    key = str(given).strip().lower().replace("-", "_")
    if key not in KEYS:
        hint = text.suggestion(key, KEYS) or f"; the keys are {', '.join(KEYS)}"
        raise InputError(f"{text.shown(given)} is no key of a metadata policy{hint}")
    return key


def parse_value(key: str, given: object) -> Value:
    """Text is taken for any value, since files and commands have nothing else."""
    word = str(given).strip().lower() if isinstance(given, Value) else ""
    read, expected = _READERS[key]
    if (value := read(word)) is None:
        raise InputError(f"must be {expected}, not {text.shown(given)}")
    return value


def _parse_pairs(pairs: Iterable[tuple[object, object]]) -> Overrides:
    found: dict[str, Value] = {}
    for name, given in pairs:
        if (key := parse_key(name)) in found:
            raise InputError(f"{key} is given twice")
        try:
            if given is not None:
                found[key] = parse_value(key, given)
        except InputError as error:
            raise InputError(f"{key} {error}") from None
    return tuple(sorted(found.items()))


_Reader = tuple[Callable[[str], Value | None], str]


def _number(least: int, most: int) -> _Reader:
    def read(word: str) -> int | None:
        return int(word) if re.fullmatch(r"[0-9]{1,9}", word) and least <= int(word) <= most else None

    return read, f"a whole number from {least} to {most}"


def _choice(choices: tuple[str, ...]) -> _Reader:
    spellings = {spelling: each for each in choices for spelling in (each, each.replace("_", "-"))}
    return spellings.get, f"{', '.join(choices[:-1])} or {choices[-1]}"


_READERS: dict[str, _Reader] = {
    "enabled": (text.FLAGS.get, "true or false"),
    "refuse_proxied": (text.FLAGS.get, "true or false"),
    "hop_limit": _number(0, USUAL_HOP_LIMIT),
    "tokens": _choice(TOKENS),
    "user_data": _choice(USER_DATA),
    "boot_seconds": _number(1, MAX_BOOT_SECONDS),
    "identity": _choice(IDENTITY),
}
