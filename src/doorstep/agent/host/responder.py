"""Keeps the responder running, and its table in line with the plan."""

import contextlib
import json
import logging
import socket
from collections.abc import Mapping

from doorstep import __version__
from doorstep.common.changes import changed_keys
from doorstep.common.contracts.table import Json
from doorstep.common.errors import HostError
from doorstep.common.system import state
from doorstep.common.system.daemons import RESPONDER, Service
from doorstep.common.system.state import StateDirectory

LOG = logging.getLogger(__name__)
# Sections of entries. An unchanged section or entry is the same object, and costs nothing.
Table = Mapping[str, Mapping[str, object]]

_ANSWER_SECONDS = 1.0
_MOST_ANSWER_BYTES = 2**20
# The file is rewritten when updates have grown it by this much.
_MOST_APPENDED_BYTES = 2**20


def ask(connection: socket.socket, line: bytes) -> Json:
    """Send an update. The answer is the responder's version and counters."""
    connection.sendall(line)
    with connection.makefile("rb") as answers:
        answer = json.loads(answers.readline(_MOST_ANSWER_BYTES))
    if not isinstance(answer, dict):
        raise ValueError("not an object")
    return answer


def counters(directory: StateDirectory) -> Json:
    try:
        with directory.connect(state.RESPONDER_SOCKET, _ANSWER_SECONDS) as connection:
            return ask(connection, b"{}\n")
    except (OSError, ValueError):
        raise HostError("the responder does not answer") from None


class Responder:
    def __init__(self, directory: StateDirectory, manage: bool) -> None:
        self.service = Service(RESPONDER, directory)
        self._directory, self._manage = directory, manage
        self._table: Table = {}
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

    def doubt(self) -> None:
        if not (self._directory.path / state.RESPONDER_TABLE).exists():
            self._appended = None

    def set_table(self, table: Table) -> None:
        """Raises HostError unless the running responder has the table. One that is starting reads the file."""
        update = table_changes(self._table, table)
        self._table = table
        line = _line(update) if update else b""
        self._save(line)
        try:
            if not self.is_connected():
                self._connect()
            elif self._connection and line:
                self._connection.settimeout(_ANSWER_SECONDS)
                ask(self._connection, line)
        except (OSError, ValueError):
            self._disconnect()
            raise HostError("the responder does not answer yet") from None

    def revive(self) -> None:
        """Start the responder from its file as it is."""
        if self._manage and (self._directory.path / state.RESPONDER_TABLE).exists():
            self.service.start()

    def _whole(self) -> bytes:
        return _line({"reset": True, **self._table})

    def _save(self, line: bytes) -> None:
        appended, self._appended = self._appended, None
        has_room = appended is not None and appended + len(line) < _MOST_APPENDED_BYTES
        if has_room and (not line or self._directory.append(state.RESPONDER_TABLE, line)):
            self._appended = (appended or 0) + len(line)
            return
        with contextlib.suppress(HostError):
            self._directory.write(state.RESPONDER_TABLE, self._whole())
            self._appended = 0

    def _connect(self) -> None:
        if not self.service.is_running():
            if not self._manage:
                raise HostError("the responder is not running; start `doorstep responder`")
            self.service.start()
        self._connection = self._directory.connect(state.RESPONDER_SOCKET, _ANSWER_SECONDS)
        version = ask(self._connection, self._whole()).get("version")
        self.service.confirm()
        if version != __version__ and self._manage and not self._upgraded:
            # HAProxy holds and repeats the requests that this interrupts.
            LOG.info("replacing the responder of version %s", version)
            self._upgraded = True
            self.service.stop()
            self._disconnect()
            self._connect()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def _line(update: Mapping[str, object]) -> bytes:
    return json.dumps(update, separators=(",", ":")).encode() + b"\n"


def table_changes(before: Table, after: Table) -> dict[str, object]:
    update: dict[str, object] = {}
    for name, new in after.items():
        old = before.get(name, {})
        if changes := {key: new.get(key) for key in changed_keys(old, new) if old.get(key) != new.get(key)}:
            update[name] = changes
    return update
