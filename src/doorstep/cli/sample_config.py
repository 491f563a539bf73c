"""Run `doorstep sample-config`."""

import argparse
import textwrap
from typing import Any

from doorstep.common.config.loader import ConfigSource
from doorstep.common.config.options import OPTIONS


def default_of(option: Any) -> str:
    """Return the default as it would be written in a file."""
    if isinstance(option.default, bool):
        return str(option.default).lower()
    if isinstance(option.default, list):
        return ",".join(option.default)
    return "" if option.default is None else str(option.default)


def sample() -> str:
    lines = ["# Doorstep's options, each with its default. `doorstep check` validates this file."]
    for section, options in OPTIONS.items():
        lines += ["", f"[{section}]"]
        for option in options:
            lines += ["", *textwrap.wrap(option.help, 79, initial_indent="# ", subsequent_indent="# ")]
            lines.append(f"#{option.name} = {default_of(option)}".rstrip())
    return "\n".join(lines) + "\n"


def run(_source: ConfigSource, _arguments: argparse.Namespace) -> int:
    print(sample(), end="")
    return 0
