"""The modules are joined into one file, because a guest on an isolated network cannot install anything."""

import re
import symtable
from pathlib import Path
from typing import Dict, Set

from doorstep.guest.system import Failure

# A module comes after those that it imports.
MODULES = (
    "system documents interfaces topology service identity placement plan dhcp networkd reconcile join install tool"
)
IMPORT = re.compile(r"(?m)^(?:import \S+|from (\S+) import (\([^)]*\)|.*))\n")


def join_modules(sources: Dict[str, str]) -> str:
    """Return one program: the last module's docstring, every import of the standard library, then each module."""
    imports: Set[str] = set()
    sections = {}
    for module, source in sources.items():
        for match in IMPORT.finditer(source):
            origin, names = match.groups()
            if not origin:
                imports.add(match.group(0))
            elif not origin.startswith("doorstep."):
                imports.update(f"from {origin} import {name}\n" for name in re.findall(r"\w+", names))
        _, docstring, code = IMPORT.sub("", source).split('"""', 2)
        sections[module] = f"\n\n# ---- {module}: {docstring.splitlines()[0]}\n\n{code.strip()}\n"
    sections = {"the imports": "".join(sorted(imports, key=lambda line: (line.startswith("from"), line))), **sections}
    owners: Dict[str, str] = {}
    for module, section in sections.items():
        for symbol in symtable.symtable(section, module, "exec").get_symbols():
            if symbol.is_local() and owners.setdefault(symbol.get_name(), module) != module:
                raise Failure(f"{owners[symbol.get_name()]} and {module} both define {symbol.get_name()}")
    return f'#!/usr/bin/env python3\n"""{docstring}"""\n\n' + "".join(sections.values())


def single_file() -> str:
    """Return the whole tool as one file. Outside its package, the tool is that file already."""
    here = Path(__file__)
    if __package__:
        return join_modules({name: here.with_name(name + ".py").read_text("ascii") for name in MODULES.split()})
    if not here.is_file():
        raise Failure("install copies this program, so save it to a file and run that")
    return here.read_text("utf-8")
