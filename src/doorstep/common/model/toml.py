"""Parse TOML, after refusing what would take the parser minutes or gigabytes."""

import re
import tomllib
import unicodedata
from typing import Any

from doorstep.common.errors import InputError
from doorstep.common.model import text

MAX_DEPTH = 16
MAX_NUMBER_LENGTH = 100
MAX_KEYS = 100_000
MAX_TOKENS = 500_000

# A string need not end, so that no character is looked at twice.
_TOKEN = re.compile(
    r'''"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*(?:"{3,5})?|"[^"\\\n]*(?:\\[^\n][^"\\\n]*)*"?'''
    r"""|'''[^']*(?:'(?!'')[^']*)*(?:'{3,5})?|'[^'\n]*'?|#[^\n]*|[\w+-]+|[][{}.=,]""",
    re.DOTALL,
)


def parse(data: bytes) -> dict[str, Any]:
    content = text.decode(data)
    _check_size(content)
    try:
        return tomllib.loads(content)
    except ValueError as error:
        raise InputError(f"not valid TOML: {error}{_lookalike(content, str(error))}") from None


def _check_size(content: str) -> None:
    depth = dots = keys = 0
    for count, found in enumerate(_TOKEN.finditer(content)):
        token, problem = found[0], None
        if token == ".":
            dots += 1
        elif token in "[]{}=,":
            depth, dots = depth + (token in "[{") - (token in "]}"), 0
        keys += token in ".=[{"
        if depth > MAX_DEPTH or dots > MAX_DEPTH:
            problem = f"a key or value is nested more than {MAX_DEPTH} deep"
        elif len(token) > MAX_NUMBER_LENGTH and token[0] in "+-0123456789":
            problem = f"a number has more than {MAX_NUMBER_LENGTH} digits"
        elif keys > MAX_KEYS or count > MAX_TOKENS:
            problem = "the file has far more keys and values than it can use"
        if problem:
            line = content.count("\n", 0, found.start()) + 1
            raise InputError(f"line {line}: {problem}")


def _lookalike(content: str, complaint: str) -> str:
    """Text pasted from a web page can hold spaces and quotes that only look like TOML's."""
    place = re.search(r"at line (\d+), column (\d+)", complaint)
    character = content.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if character.isascii():
        return ""
    return f"; the character there is {unicodedata.name(character, ascii(character))}, so type it again"
