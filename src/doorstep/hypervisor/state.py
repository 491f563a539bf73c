"""Only root can enter the state folder.

It is `doorstep` below state_path. If another account controls state_path, as Neutron's does in a stock
agent's options, it is a folder below /var/lib/doorstep instead.

Nothing in it is needed to start, but some of it cannot be rebuilt, such as the last good channels file
and posted passwords. While it cannot be written, all else can live in a spare folder below /run.
"""

import contextlib
import fcntl
import os
import socket
import struct
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from doorstep.common.contracts.paths import AGENT_SOCKET, CERTIFICATES, JAIL, STORED
from doorstep.common.errors import HostError
from doorstep.hypervisor.ownership import is_roots_folder, only_root_controls

_REFUGES, _SPARES = Path("/var/lib/doorstep"), Path("/run/doorstep")


class StateDirectory:
    def __init__(self, state_path: Path, name: str = "doorstep") -> None:
        self.usual = state_path / name
        self.refuge = _REFUGES / "-".join(state_path.parts[1:] or ["root"])[-200:]
        self.spare = _SPARES / self.refuge.name
        # This says why the last write to the folder failed. `try_writing` brings it up to date.
        self.failure = ""
        # The agent restarts if its folder moves, and so need not look for it at each use.
        self._created: Path | None = None

    @property
    def path(self) -> Path:
        """HAProxy and the responder run here."""
        if self._created:
            return self._created
        return self.spare if os.path.isdir(self.spare / JAIL) else self.stored

    @property
    def stored(self) -> Path:
        """This is where the folder is now. One that is still root's own is used until the agent has moved it."""
        if os.path.isdir(self.refuge):
            return self.refuge
        return self.usual if is_roots_folder(self.usual) or only_root_controls(self.usual.parent) else self.refuge

    def needs_refuge(self) -> bool:
        return os.path.isdir(self.refuge) or not only_root_controls(self.usual.parent)

    def locate(self, name: str) -> Path:
        if name in STORED:
            return self.stored / name
        return self.spare / name if name == AGENT_SOCKET and os.path.exists(self.spare / name) else self.path / name

    def create(self) -> None:
        for folder, mode in ((self.path, 0o700), (self.path / CERTIFICATES, 0o700), (self.path / JAIL, 0o711)):
            folder.mkdir(mode=mode, parents=True, exist_ok=True)
            if not is_roots_folder(folder):
                raise HostError(f"{folder} must be a folder that belongs to root")
            if folder.stat().st_mode & 0o777 != mode:
                folder.chmod(mode)
        self._created = self.path

    def try_writing(self) -> None:
        try:
            self.stored.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.stored, buffering=0) as file:
                file.write(b"?")
            self.failure = ""
        except OSError as error:
            self.failure = f"cannot write in {self.stored}: {error.strerror}"

    def read(self, name: str) -> bytes | None:
        try:
            return self.locate(name).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes, durable: bool = False) -> None:
        """Readers see the old content or the new, even when the disk is full."""
        path = self.locate(name)
        draft = Path(f"{path}.new")
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            self.failure = self.failure or f"cannot write in {path.parent}: {error.strerror}"
            raise HostError(f"cannot write {path}: {error.strerror}") from None

    def append(self, name: str, data: bytes) -> bool:
        """Append all of the data or none. Return False if the file is gone or the disk is full."""
        try:
            with open(os.open(self.path / name, os.O_WRONLY | os.O_APPEND), "ab", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                if file.write(data) == len(data):
                    return True
                file.truncate(size)
        except OSError:
            pass
        return False

    def lock(self, process: str, mode: int = fcntl.LOCK_EX) -> int | None:
        """Return a descriptor that holds the process's lock, or None if it is running.

        Unlike a process ID, a lock cannot go stale, and it shows across containers.
        """
        # A lock that is only read can be taken in a folder that has turned read-only.
        flags = os.O_RDONLY | (os.O_CREAT if mode == fcntl.LOCK_EX else 0)
        descriptor = os.open(self.path / f"{process}.lock", flags, 0o600)
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return descriptor

    def acquire(self, process: str) -> int:
        """Take the lock, waiting out another process's `is_running`. Raise an error if the lock stays held."""
        deadline = time.monotonic() + 0.5
        while (descriptor := self.lock(process)) is None:
            if time.monotonic() > deadline:
                raise HostError(f"another {process} is already running with {self.path}")
            time.sleep(0.01)
        return descriptor

    def is_running(self, process: str) -> bool:
        try:
            descriptor = self.lock(process, fcntl.LOCK_SH)
        except FileNotFoundError:
            return False
        if descriptor is not None:
            os.close(descriptor)
        return descriptor is None

    @contextlib.contextmanager
    def _short(self, path: Path) -> Iterator[str]:
        # A socket's path holds 107 bytes, which state_path alone may exceed.
        folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{folder}/{path.name}"
        finally:
            os.close(folder)

    def connect(self, name: str, timeout: float) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(timeout)
            with self._short(self.locate(name)) as path:
                connection.connect(path)
        except OSError:
            connection.close()
            raise
        return connection

    def listen(self, name: str, owner: int = 0, kind: int = socket.SOCK_STREAM) -> socket.socket:
        listener, path = socket.socket(socket.AF_UNIX, kind), self.locate(name)
        path.unlink(missing_ok=True)
        with self._short(path) as short:
            listener.bind(short)
        path.chmod(0o600)
        os.chown(path, owner, -1)
        if kind == socket.SOCK_STREAM:
            listener.listen(4096)
        return listener


def peer_credentials(connection: socket.socket) -> tuple[int, int]:
    """Return the process and the user that made the socket's other end. The process is 0 if out of sight."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid
