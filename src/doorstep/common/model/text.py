"""Check text from outside.

What passes here has no character that means anything to HAProxy, OpenFlow, HTTP or a path,
so later stages can embed it as it is.
"""

import difflib
import re
from collections.abc import Iterable

from doorstep.common.errors import InputError

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TOKEN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_MAC = re.compile(r"[0-9a-f]{2}(:[0-9a-f]{2}){5}")
# oslo.config takes the same words.
FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def shown(value: object) -> str:
    """Quote a value for a message: one line, of bounded length."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:80], list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def is_uuid(text: str) -> bool:
    return _UUID.fullmatch(text.lower()) is not None


def is_token(text: str) -> bool:
    return _TOKEN.fullmatch(text) is not None


def token(value: object, what: str) -> str:
    if not isinstance(value, str) or not is_token(value):
        raise InputError(f"{what} {shown(value)} must be 1 to 128 letters, digits, '.', '_' or '-'")
    return value


def identifier(value: object, what: str) -> str:
    """Return a checked token, in lower case if it is a UUID."""
    text = token(value, what)
    return text.lower() if is_uuid(text) else text


def mac(value: object) -> str:
    text = value.lower() if isinstance(value, str) else ""
    if not _MAC.fullmatch(text) or int(text[:2], 16) & 1:
        raise InputError(f"{shown(value)} is not a unicast MAC address")
    return text


def decode(data: bytes) -> str:
    """Read a text file as editors save it: UTF-8, with or without a byte order mark, and with any line ending."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
