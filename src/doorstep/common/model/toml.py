"""Parse TOML, after refusing what would take the parser minutes or gigabytes."""

import re
import tomllib
import unicodedata
from typing import Any

from doorstep.common.errors import InputError
from doorstep.common.model import text

MAX_DEPTH, MAX_DIGITS = 16, 1000
# Each key, table and item of a list has one of these characters.
MAX_MARKS = 500_000
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH + 1}}}""")


def parse(data: bytes) -> dict[str, Any]:
    content = text.decode(data)
    too_deep = InputError(f"a key or value is nested more than {MAX_DEPTH} deep")
    if sum(map(content.count, ",#")) + 4 * sum(map(content.count, "=[{")) + 2 * content.count(".") > MAX_MARKS:
        raise InputError("the file has far more keys and values than it can use")
    if re.search(rf"\b[0-9]\w{{{MAX_DIGITS}}}", content):
        raise InputError(f"a number has more than {MAX_DIGITS} digits")
    if _DEEP_KEY.search(content):
        raise too_deep
    try:
        return tomllib.loads(content)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"not valid TOML: {error}{_lookalike(content, str(error))}") from None


def _lookalike(content: str, complaint: str) -> str:
    """Text pasted from a web page can hold spaces and quotes that only look like TOML's."""
    place = re.search(r"at line (\d+), column (\d+)", complaint)
    character = content.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if character.isascii():
        return ""
    return f"; the character there is {unicodedata.name(character, ascii(character))}, so type it again"
