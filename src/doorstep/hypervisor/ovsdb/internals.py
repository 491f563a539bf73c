"""Only this module patches or reads the private parts of the `ovs` library, and it names one that is missing."""

import errno
import json
import re
import uuid
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import ovs.db.idl
import ovs.dns_resolve
import ovs.jsonrpc
import ovs.util

from doorstep.common.errors import HostError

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
    """The library's own parser is 60 times slower, and drops the connection if a read ends inside a character."""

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


class _Transaction:
    """This stands in for the library's own, which can neither select nor mutate freely."""

    def __init__(self, answered: Callable[[Any], None]) -> None:
        self._answered = answered

    def _process_reply(self, message: Any) -> bool:
        self._answered(message)
        return True


class Idl(ovs.db.idl.Idl):  # type: ignore[misc]
    """This takes over a session that is open already, and notes each row that changes."""

    def __init__(self, session: Any, remotes: str, schema: Any, probe_interval: int | None) -> None:
        super().__init__(remotes, schema, probe_interval, leader_only=False)
        _need(self, "_session", "_outstanding_txns", "_last_seqno")
        self.touched: set[tuple[str, uuid.UUID]] = set()
        self._session = session

    @property
    def is_monitoring(self) -> bool:
        is_current = self._session.is_connected() and self._session.get_seqno() == self._last_seqno
        return bool(is_current and self.state == self.IDL_S_MONITORING)

    def notify(self, event: str, row: Any, updates: Any = None) -> None:
        # Some releases of the library, from 3.3.0 to 3.5.1, also report the rows of the _Server database.
        if self.tables.get(row._table.name) is row._table:
            self.touched.add((row._table.name, row.uuid))

    def send(self, request: Any, answered: Callable[[Any], None]) -> None:
        self._outstanding_txns[request.id] = _Transaction(answered)
        self._session.send(request)


def cells(row: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield each column's name, type and datum. The library leaves out the datum of one that is empty."""
    return ((name, column.type, row._data.get(name)) for name, column in row._table.columns.items())


def use_resolver(resolve: Callable[[str], str | None]) -> None:
    """By itself the library resolves no names without the unbound bindings."""
    ovs.dns_resolve.resolve = resolve


def install() -> None:
    _need(ovs, "dns_resolve.resolve", "jsonrpc.Connection.recv_wait", "db.idl.Transaction._process_reply")
    _need(ovs.db.idl.Row(None, None, None, {}), "_table", "_data")
    ovs.jsonrpc.Connection = _Connection


def _need(owner: object, *names: str) -> None:
    for name in names:
        try:
            attrgetter(name)(owner)
        except AttributeError:
            raise HostError(f"this release of the Python library `ovs` lacks {name}, which Doorstep needs") from None
