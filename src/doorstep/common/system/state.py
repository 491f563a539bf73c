"""Only root can enter the state folder.

It is `doorstep` below state_path. If another account controls state_path, as Neutron's does in a stock
agent's options, it is a folder below /var/lib/doorstep instead.

Nothing in it is needed to start, but some of it cannot be rebuilt, such as the last good channels file,
the boot windows and posted passwords.
"""

import contextlib
import fcntl
import os
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from doorstep.common.contracts.paths import CERTIFICATES, JAIL
from doorstep.common.errors import HostError
from doorstep.common.system.ownership import is_roots_folder, only_root_controls

_REFUGES = Path("/var/lib/doorstep")


class StateDirectory:
    def __init__(self, state_path: Path, name: str = "doorstep") -> None:
        self.usual = state_path / name
        self.refuge = _REFUGES / "-".join(state_path.parts[1:] or ["root"])[-200:]

    @property
    def path(self) -> Path:
        """This is where the folder is now. One that is still root's own is used until the agent has moved it."""
        if os.path.isdir(self.refuge):
            return self.refuge
        return self.usual if is_roots_folder(self.usual) or only_root_controls(self.usual.parent) else self.refuge

    def needs_refuge(self) -> bool:
        return os.path.isdir(self.refuge) or not only_root_controls(self.usual.parent)

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not is_roots_folder(self.path):
            raise HostError(f"{self.path} must be a folder that belongs to root")
        self.path.chmod(0o700)
        (self.path / CERTIFICATES).mkdir(mode=0o700, exist_ok=True)
        (self.path / JAIL).mkdir(exist_ok=True)
        (self.path / JAIL).chmod(0o711)

    def read(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes, durable: bool = False) -> None:
        """Readers see the old content or the new, even when the disk is full."""
        draft = self.path / f"{name}.new"
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(self.path / name)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise HostError(f"cannot write {self.path / name}: {error.strerror}") from None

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
        descriptor = os.open(self.path / f"{process}.lock", os.O_RDWR | os.O_CREAT, 0o600)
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
        descriptor = self.lock(process, fcntl.LOCK_SH)
        if descriptor is not None:
            os.close(descriptor)
        return descriptor is None

    @contextlib.contextmanager
    def _short(self, name: str) -> Iterator[str]:
        # A socket's path holds 107 bytes, which state_path alone may exceed.
        folder = os.open(self.path, os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{folder}/{name}"
        finally:
            os.close(folder)

    def connect(self, name: str, timeout: float) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(timeout)
            with self._short(name) as path:
                connection.connect(path)
        except OSError:
            connection.close()
            raise
        return connection

    def listen(self, name: str, owner: int = 0, kind: int = socket.SOCK_STREAM) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX, kind)
        (self.path / name).unlink(missing_ok=True)
        with self._short(name) as path:
            listener.bind(path)
        (self.path / name).chmod(0o600)
        os.chown(self.path / name, owner, -1)
        if kind == socket.SOCK_STREAM:
            listener.listen(4096)
        return listener


def peer_credentials(connection: socket.socket) -> tuple[int, int]:
    """Return the process and the user that made the socket's other end. The process is 0 if out of sight."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid
