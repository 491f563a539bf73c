"""Make the `ovs` library parse with the standard library's JSON.

Its own parser is pure Python unless it was built against libopenvswitch, and 60 times slower.
It also drops the connection when a read ends inside a UTF-8 character, which any port's name
could cause.
"""

import errno
import json
import re
from typing import Any

import ovs.jsonrpc
import ovs.util

_UP_TO_BRACE = re.compile(rb'(?:[^"{}]++|"(?:[^"\\]++|\\.)*+")*+([{}])', re.DOTALL)


class Splitter:
    """This finds where each JSON object of a stream ends."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._scanned = 0
        self._depth = 0
        self._complete = False

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def has_object(self) -> bool:
        while not self._complete and (found := _UP_TO_BRACE.match(self._buffer, self._scanned)):
            self._scanned = found.end()
            self._depth += 1 if found[1] == b"{" else -1
            self._complete = self._depth <= 0
        return self._complete

    def take(self) -> bytes:
        whole = bytes(self._buffer[: self._scanned])
        del self._buffer[: self._scanned]
        self._scanned, self._depth, self._complete = 0, 0, False
        return whole


class _Connection(ovs.jsonrpc.Connection):  # type: ignore[misc]
    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._splitter = Splitter()

    def recv(self) -> tuple[int, Any]:
        while not self.status and not self._splitter.has_object():
            error, data = self.stream.recv(65536)
            if error == errno.EAGAIN:
                return error, None
            if error or not data:
                self.error(error or ovs.util.EOF)
            else:
                self.received_bytes += len(data)
                self._splitter.feed(data)
        if not self.status:
            try:
                message = ovs.jsonrpc.Message.from_json(json.loads(self._splitter.take()))
            except ValueError:
                message = None
            if isinstance(message, ovs.jsonrpc.Message):
                return 0, message
            self.error(errno.EPROTO)
        return self.status, None

    def recv_wait(self, poller: Any) -> None:
        if self._splitter.has_object():
            poller.immediate_wake()
        else:
            super().recv_wait(poller)


def install() -> None:
    ovs.jsonrpc.Connection = _Connection
