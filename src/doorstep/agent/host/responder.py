"""Keep the responder running, and its table in line with the plan."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterable

from doorstep import __version__
from doorstep.common.contracts import paths
from doorstep.common.contracts.table import Table, Update
from doorstep.common.errors import HostError
from doorstep.hypervisor import responder_control
from doorstep.hypervisor.daemons import RESPONDER, Daemon, runs_replaced_code
from doorstep.hypervisor.state import StateDirectory

LOG = logging.getLogger(__name__)
# The file is rewritten when updates have grown it by this much.
_MOST_APPENDED_BYTES = 2**20


class Responder:
    def __init__(self, directory: StateDirectory, manage: bool) -> None:
        self.daemon = Daemon(RESPONDER, directory)
        self._directory, self._manage = directory, manage
        self._table: Table | None = None
        self._appended: int | None = None
        self._connection: socket.socket | None = None
        self._upgraded = False

    @property
    def file_is_current(self) -> bool:
        return self._appended is not None

    def is_connected(self) -> bool:
        if self._connection:
            self._connection.setblocking(False)
            try:
                self._connection.recv(1)
            except BlockingIOError:
                return True
            except OSError:
                pass
            self._disconnect()
        return False

    def recheck(self) -> None:
        """Notice a file that has gone, so that the next restart finds it, and a Python that was updated."""
        if not (self._directory.path / paths.RESPONDER_TABLE).exists():
            self._appended = None
        if runs_replaced_code(self.daemon.pid()):
            self._upgraded = False
            self._disconnect()

    def set_table(self, table: Table) -> None:
        """Raise HostError unless the running responder has the table. One that is starting reads the file."""
        update, self._table = Update.between(self._table, table), table
        self._save(table, update.encode() if update != Update() else b"")
        try:
            if not self.is_connected():
                self._connect(table)
            elif self._connection and update != Update():
                responder_control.send(self._connection, update)
        except OSError:
            self._disconnect()
            raise HostError(self.daemon.failure() or "the responder does not answer yet") from None

    def forget(self, keys: Iterable[str]) -> None:
        """Take these guests from the table, where there is no plan to make a whole one from."""
        update = Update(guests=dict.fromkeys(keys))
        self._directory.append(paths.RESPONDER_TABLE, update.encode())
        if self.daemon.is_running():
            with self._directory.connect(paths.RESPONDER_SOCKET, responder_control.ANSWER_SECONDS) as connection:
                responder_control.send(connection, update)

    def revive(self) -> None:
        """Start the responder from its file as it is."""
        if self._manage and (self._directory.path / paths.RESPONDER_TABLE).exists():
            self.daemon.start()

    def _save(self, table: Table, line: bytes) -> None:
        appended, self._appended = self._appended, None
        has_room = appended is not None and appended + len(line) < _MOST_APPENDED_BYTES
        if has_room and (not line or self._directory.append(paths.RESPONDER_TABLE, line)):
            self._appended = (appended or 0) + len(line)
            return
        with contextlib.suppress(HostError):
            self._directory.write(paths.RESPONDER_TABLE, Update.between(None, table).encode())
            self._appended = 0

    def _connect(self, table: Table) -> None:
        if not self.daemon.is_running():
            if not self._manage:
                raise HostError("the responder is not running; start `doorstep responder`, or read its log")
            self.daemon.start()
        self._connection = self._directory.connect(paths.RESPONDER_SOCKET, responder_control.ANSWER_SECONDS)
        version = responder_control.send(self._connection, Update.between(None, table)).version
        self.daemon.confirm()
        pid = self.daemon.pid()
        if self._upgraded or not pid or (version == __version__ and not runs_replaced_code(pid)):
            return
        # HAProxy holds and repeats the requests that this interrupts.
        LOG.info("replacing the responder of version %s", version)
        self._upgraded = True
        if self._manage:
            self.daemon.stop()
            self._disconnect()
            self._connect(table)
        else:
            # Its service manager starts the next.
            os.kill(pid, RESPONDER.gentle_signal)

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
