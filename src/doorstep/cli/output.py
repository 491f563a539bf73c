"""Terminal output. Tenants choose some of what is shown, so it is never read as markup or escapes."""

import json
import shutil
import sys
from collections.abc import Iterable, Sequence


def printable(value: object) -> str:
    text = str(value)
    return text if text.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def say(line: str = "") -> None:
    print(printable(line), flush=True)


def warn(line: str) -> None:
    print(f"doorstep: {printable(line)}", file=sys.stderr, flush=True)


def show_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell in (None, "") else printable(cell)) for cell in row))
    # In a pipe nothing is folded, so that grep finds whole IDs.
    console = Console(width=shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
