"""The server holds these transactions until their `wait` operations are met, and then runs them by itself.

They last as long as their connection, whether or not anyone reads from it.
"""

import itertools
import socket
import time
from collections.abc import Sequence
from typing import Any

import ovs.jsonrpc

from doorstep.common.ovsdb.database import Operation

_RETRY_MS = 100
_FLUSH_SECONDS = 2.0


class StandingOrders:
    def __init__(self, name: str, remote: str, lock: str) -> None:
        self._name, self._lock = name, lock
        self._session = ovs.jsonrpc.Session.open(remote)
        self._session.reconnect.set_backoff(_RETRY_MS, _RETRY_MS)
        self._serials = itertools.count()
        self._connection = self._barrier = -1
        # The server has read all that was placed on this connection before `ask_confirmation`.
        self.is_confirmed = False
        # This is the server's complaint about a transaction on this connection, if it had one.
        self.failure = ""

    def connect(self) -> bool:
        """Return True when there is a new connection, which holds no orders yet. This never blocks."""
        self._session.run()
        if not self._session.is_connected() or self._connection == self._session.get_seqno():
            return False
        self._connection, self._barrier, self.is_confirmed, self.failure = self._session.get_seqno(), -1, False, ""
        self._request("lock", [self._lock])
        return True

    def place(self, operations: Sequence[Operation]) -> int:
        return self._request("transact", [self._name, *operations])

    def cancel(self, order: int) -> None:
        self._session.send(ovs.jsonrpc.Message.create_notify("cancel", [order]))

    def ask_confirmation(self) -> None:
        if self._barrier < 0:
            self._barrier = self._request("echo", [])

    def take_completed(self) -> list[int]:
        completed = []
        while reply := self._session.recv():
            if reply.id == self._barrier:
                self.is_confirmed = True
            elif isinstance(reply.result, list):
                if errors := [each for each in reply.result if each and "error" in each]:
                    self.failure = f"the database refused one: {errors[0]}"
                else:
                    completed.append(reply.id)
        return completed

    def wait(self, poller: Any) -> None:
        self._session.wait(poller)
        self._session.recv_wait(poller)

    def connection(self) -> socket.socket | None:
        """Return the connection that holds the orders, if it is up."""
        is_up = self._session.is_connected() and self._connection == self._session.get_seqno()
        return self._session.rpc.stream.socket if is_up else None

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._session.get_backlog() and time.monotonic() < deadline:
            time.sleep(0.01)
            self._session.run()

    def _request(self, method: str, parameters: list[Any]) -> int:
        message = ovs.jsonrpc.Message.create_request(method, parameters)
        serial = message.id = next(self._serials)
        self._session.send(message)
        return serial
