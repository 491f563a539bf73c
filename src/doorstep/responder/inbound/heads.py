"""Read and write the heads of HTTP messages. A guest's answer is as untrusted as its requests."""

import asyncio
import re
from collections.abc import Mapping
from http import HTTPStatus

# A stream's reader must have this limit.
MAX_BYTES = 65536
_FIELD = re.compile(r"([A-Za-z0-9_.-]+):[ \t]*([ -~\t\x80-\xff]*)")


class RefusalError(Exception):
    """The caller gets this status and text."""

    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


async def read(reader: asyncio.StreamReader, first_line: re.Pattern[str]) -> tuple[re.Match[str], dict[str, str]]:
    """Return the first line and the fields, by their names in lower case. Raise ValueError or EOFError."""
    try:
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]
    except asyncio.LimitOverrunError:
        raise ValueError("the head is too long") from None
    start, fields = first_line.fullmatch(first), [*map(_FIELD.fullmatch, lines)]
    if not (start and all(fields)):
        raise ValueError("the head is malformed")
    return start, {each[1].lower(): each[2].rstrip() for each in fields if each}


def written(first_line: str, fields: Mapping[str, object]) -> bytes:
    return "".join([f"{first_line}\r\n", *(f"{name}: {value}\r\n" for name, value in fields.items()), "\r\n"]).encode(
        "latin-1"
    )


def whole_answer(status: int, body: bytes, content_type: str = "text/plain") -> bytes:
    fields = {"Content-Type": content_type, "Content-Length": len(body)}
    return written(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", fields) + body
