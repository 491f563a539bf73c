"""Parses the command line. Each command's module is imported only when it runs, to start quickly."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from doorstep import __version__
from doorstep.errors import DoorstepError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="doorstep")
    parser.add_argument("--version", action="version", version=f"doorstep {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--config-file", action="append", default=[], type=Path, metavar="FILE")
        command.add_argument("--config-dir", action="append", default=[], type=Path, metavar="DIR")
        command.set_defaults(module=name)
        return command

    add("agent", "Serve this host's guests, in the foreground.")
    add("status", "Show what is served, and what is wrong.").add_argument("--json", action="store_true")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        from doorstep.config.loader import ConfigSource

        source = ConfigSource(arguments.config_file, arguments.config_dir)
        return int(importlib.import_module(f"doorstep.cli.{arguments.module}").run(source, arguments))
    except (DoorstepError, OSError) as error:
        print(f"doorstep: {error}", file=sys.stderr)
        return 1
