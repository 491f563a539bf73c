"""Keep a live copy of some columns of an OVSDB database, as plain values, without blocking the caller."""

import logging
import random
import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import ovs.db.idl
import ovs.jsonrpc
import ovs.poller
import ovs.stream
import ovs.timeval

from doorstep.common.errors import HostError
from doorstep.hypervisor.ovsdb import internals
from doorstep.hypervisor.ovsdb.internals import Idl

# A row is replaced, never changed. A column is a dict, a tuple, a value, or None for an empty optional one.
# A UUID, as a key or as a reference, is an int: formatting a bridge's thousand ports would take milliseconds.
Row = Mapping[str, Any]
Operation = Mapping[str, Any]
Clauses = list[Any]
# Gets the operations' results, or None if the transaction failed or the connection was lost.
Callback = Callable[[list[Any] | None], None]

LOG = logging.getLogger(__name__)
_FIRST_HANDSHAKE_MS, _LONGEST_HANDSHAKE_MS = 2000, 60000


def use_tls(private_key: Path, certificate: Path, ca_file: Path) -> None:
    """The files are read again at each connection, so they can be rotated."""
    ovs.stream.Stream.ssl_set_private_key_file(str(private_key))
    ovs.stream.Stream.ssl_set_certificate_file(str(certificate))
    ovs.stream.Stream.ssl_set_ca_cert_file(str(ca_file))


def as_map(values: Mapping[str, str]) -> list[Any]:
    return ["map", [list(pair) for pair in values.items()]]


def as_uuid(key: int) -> list[str]:
    return ["uuid", str(uuid.UUID(int=key))]


def is_row(key: int) -> Clauses:
    return [["_uuid", "==", as_uuid(key)]]


def edit_map(table: str, where: Clauses, column: str, changes: Mapping[str, str | None]) -> Operation:
    """Set some keys of a map column, remove those given as None, and leave the others."""
    kept = {key: value for key, value in changes.items() if value is not None}
    mutations = [[column, "delete", ["set", list(changes)]], [column, "insert", as_map(kept)]]
    return {"op": "mutate", "table": table, "where": where, "mutations": mutations}


class _Request:
    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._done = False

    def answered(self, message: Any) -> None:
        results = message.result if isinstance(message.result, list) else [{"error": message.error}]
        errors = [result for result in results if result and "error" in result]
        if errors:
            LOG.warning("an OVSDB transaction failed: %s", errors[0])
        self.finish(None if errors else results)

    def finish(self, results: list[Any] | None) -> None:
        if not self._done:
            self._done = True
            self._callback(results)


class Database:
    def __init__(
        self,
        name: str,
        remotes: Sequence[str],
        columns: Mapping[str, Sequence[str]],
        conditions: Mapping[str, Clauses] | None = None,
        probe_interval: int | None = None,
        retry_ms: tuple[int, int] = (100, 200),
    ) -> None:
        internals.install()
        self.remotes = ",".join(remotes)
        # The last rows seen stay here while the server is away.
        self.rows: dict[str, dict[int, Row]] = {table: {} for table in columns}
        self.connected = False
        self._name, self._columns = name, columns
        self._conditions = dict(conditions or {})
        self._probe_interval, self._retry_ms = probe_interval, retry_ms
        self._session = ovs.jsonrpc.Session.open_multiple(list(remotes), probe_interval=probe_interval)
        self._asked_at = -1
        self._handshake_ms = _FIRST_HANDSHAKE_MS
        self._idl: Idl | None = None
        self._requests: list[_Request] = []
        self._changed: set[tuple[str, int]] = set()

    def take_changes(self) -> set[tuple[str, int]]:
        """Return the (table, UUID) of each row added, changed or removed since the last call."""
        changed, self._changed = self._changed, set()
        return changed

    def run(self) -> None:
        # A short, random delay: service must return soon, and not on all hosts in the same instant.
        self._session.reconnect.min_backoff = self._session.reconnect.max_backoff = random.randint(*self._retry_ms)
        self._allow_slow_handshake()
        try:
            if self._idl is None:
                self._fetch_schema()
            if self._idl is not None:
                self._follow(self._idl)
        except OSError as error:
            # A TLS file that cannot be read, say in the middle of a rotation.
            LOG.debug("cannot connect to %s: %s", self.remotes, error)
            self._session.reconnect.connect_failed(ovs.timeval.msec(), error.errno or 0)

    def wait(self, poller: Any) -> None:
        self._session.wait(poller)
        self._session.recv_wait(poller)

    def columns(self, table: str) -> Collection[str]:
        """Return the wanted columns that the server's schema has, or None before it has first answered."""
        return self._idl.tables[table].columns if self._idl else ()

    def watch(self, table: str, clauses: Clauses) -> None:
        """Receive only the rows that meet one of the clauses."""
        # Open vSwitch 3.1's server can crash on a new condition that names a column which is not monitored.
        assert all(each[0] in self._columns[table] for each in clauses if isinstance(each, list))
        self._conditions[table] = clauses
        if self._idl is not None and self.connected:
            self._send_conditions(self._idl)

    def is_watching(self, table: str) -> bool:
        """Say whether `rows` holds all that the last call of `watch` asked for."""
        if self._idl is None or not self.connected:
            return False
        state = self._idl.tables[table].condition_state
        return state.new is None and state.requested is None and state.acked == (self._conditions[table] or [False])

    def submit(self, operations: Sequence[Operation], callback: Callback) -> None:
        if self._idl is None or not self.connected:
            callback(None)
            return
        request = _Request(callback)
        self._requests = [each for each in self._requests if not each._done] + [request]
        self._idl.send(ovs.jsonrpc.Message.create_request("transact", [self._name, *operations]), request.answered)

    def transact(self, operations: Sequence[Operation], timeout: float = 5.0) -> list[Any]:
        """This blocks. On return, `rows` shows the change."""
        outcome: list[list[Any] | None] = []
        self.submit(operations, outcome.append)
        self.block_until(lambda: bool(outcome), timeout)
        if outcome[0] is None:
            raise HostError(f"the database at {self.remotes} did not take a change")
        return outcome[0]

    def block_until(self, condition: Callable[[], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        self.run()
        while not condition():
            if time.monotonic() > deadline:
                raise HostError(f"the database at {self.remotes} does not answer")
            poller = ovs.poller.Poller()
            self.wait(poller)
            poller.timer_wait(100)
            poller.block()
            self.run()

    def acquire(self, lock: str) -> bool:
        """Take a lock that lasts as long as the connection. Blocks; False if another client has it."""
        self.block_until(lambda: self.connected, 5.0)
        idl = self._idl
        assert idl is not None
        idl.set_lock(lock)
        self.block_until(lambda: bool(idl.has_lock or idl.is_lock_contended), 5.0)
        return bool(idl.has_lock)

    def close(self) -> None:
        self._session.close()

    def _allow_slow_handshake(self) -> None:
        """The library's back-off is also its time limit for connecting. That limit doubles each time it runs out."""
        reconnect = self._session.reconnect
        if reconnect.is_connected():
            self._handshake_ms = _FIRST_HANDSHAKE_MS
        elif reconnect.state is reconnect.ConnectInProgress:
            reconnect.backoff = self._handshake_ms
            if ovs.timeval.msec() >= reconnect.state_entered + self._handshake_ms:
                self._handshake_ms = min(2 * self._handshake_ms, _LONGEST_HANDSHAKE_MS)

    def _fetch_schema(self) -> None:
        self._session.run()
        if not self._session.is_connected():
            return
        if self._asked_at != self._session.get_seqno():
            self._asked_at = self._session.get_seqno()
            self._session.send(ovs.jsonrpc.Message.create_request("get_schema", [self._name]))
        reply = self._session.recv()
        if reply is None:
            return
        if not isinstance(reply.result, dict):
            self._session.force_reconnect()
            return
        helper = ovs.db.idl.SchemaHelper(schema_json=_without_references(reply.result))
        for table, columns in self._columns.items():
            # An older schema lacks some columns, which then read as absent.
            known = reply.result["tables"][table]["columns"]
            helper.register_columns(table, [column for column in columns if column in known])
        self._idl = Idl(self._session, self.remotes, helper, self._probe_interval)
        self._send_conditions(self._idl)

    def _send_conditions(self, idl: Idl) -> None:
        for table, clauses in self._conditions.items():
            idl.cond_change(table, clauses)
        if self.connected:
            idl.send_cond_change()

    def _follow(self, idl: Idl) -> None:
        was_connected, connection = self.connected, self._session.get_seqno()
        idl.run()
        self.connected = idl.is_monitoring and self._session.get_seqno() == connection
        if not self.connected:
            for request in self._requests:
                request.finish(None)
            # A server's last updates can arrive together with its close.
            if not was_connected:
                return
        if not was_connected:
            # The library says nothing of the rows that went while it was away.
            idl.touched |= {(table, uuid.UUID(int=key)) for table, rows in self.rows.items() for key in rows}
            self._send_conditions(idl)
        for table, row_uuid in idl.touched:
            self._copy(table, row_uuid.int, idl.tables[table].rows.get(row_uuid))
        idl.touched.clear()
        for table, rows in self.rows.items():
            # Nor of a new row whose columns are all empty.
            if len(rows) != len(idl.tables[table].rows):
                for row_uuid, row in idl.tables[table].rows.items():
                    self._copy(table, row_uuid.int, row)

    def _copy(self, table: str, key: int, row: Any) -> None:
        plain = None if row is None else {name: _plain(kind, datum) for name, kind, datum in internals.cells(row)}
        if plain == self.rows[table].get(key):
            return
        self._changed.add((table, key))
        if plain is None:
            del self.rows[table][key]
        else:
            self.rows[table][key] = plain


def _plain(kind: Any, datum: Any) -> Any:
    atoms = datum.values if datum is not None else {}
    if kind.is_map():
        return {key.value: value.value for key, value in atoms.items()}
    values = [atom.value for atom in atoms]
    if values and isinstance(values[0], uuid.UUID):
        values = [value.int for value in values]
    return tuple(values) if kind.n_max > 1 else values[0] if values else None


def _without_references(schema: Any) -> Any:
    """Make each reference read as a UUID, so that its table need not be copied."""
    if isinstance(schema, dict):
        return {k: _without_references(v) for k, v in schema.items() if k not in ("refTable", "refType")}
    return schema
