"""Write to the terminal. Tenants choose some of what is shown, so it is never read as escapes."""

import json
import sys
from collections.abc import Iterable, Sequence

import msgspec


def printable(value: object) -> str:
    text = str(value).encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)
    return text if text.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def say(line: str = "") -> None:
    print(printable(line), flush=True)


def warn(line: str) -> None:
    print(f"doorstep: {printable(line)}", file=sys.stderr, flush=True)


def show_json(document: object) -> None:
    print(json.dumps(msgspec.to_builtins(document), indent=2))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Nothing is folded, so that an ID can be copied or searched for whole."""
    lines = [headings, *(["-" if cell in (None, "") else printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
