"""The passwords that guests of `metadata_dir` have posted: a file for each instance, in the state folder.

A guest encrypts its password to the instance's public key first, and Doorstep keeps the bytes as they came.
"""

import contextlib
import os
from pathlib import Path
from typing import Self

from doorstep.common.model import text

# This is Nova's limit.
MAX_BYTES = 1020


class Passwords:
    """It holds the folder open, since the responder cannot enter the state folder once it has given up root."""

    def __init__(self, folder: Path) -> None:
        self._folder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)

    @classmethod
    def writable_by(cls, folder: Path, gid: int) -> Self:
        folder.mkdir(mode=0o700, exist_ok=True)
        passwords = cls(folder)
        found = os.fstat(passwords._folder)
        # On a disk that has turned read-only, those that are there can still be read.
        if (found.st_uid, found.st_gid, found.st_mode & 0o777) != (0, gid, 0o770):
            os.fchown(passwords._folder, 0, gid)
            os.fchmod(passwords._folder, 0o770)
        return passwords

    def read(self, instance_id: str) -> bytes:
        """Return nothing if none is set."""
        try:
            with open(self._open(_name(instance_id), os.O_RDONLY), "rb") as file:
                return file.read(MAX_BYTES) or b""
        except FileNotFoundError:
            return b""

    def set_once(self, instance_id: str, password: bytes) -> bool:
        """Return False if one is set already. Only one process may call this."""
        if self.read(instance_id):
            return False
        draft = f".{_name(instance_id)}"
        self._remove(draft)
        with open(self._open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
            file.write(password)
            file.flush()
            os.fsync(file.fileno())
        os.rename(draft, _name(instance_id), src_dir_fd=self._folder, dst_dir_fd=self._folder)
        return True

    def clear(self, instance_id: str) -> None:
        self._remove(_name(instance_id))

    def copy_to(self, folder: Path, uid: int) -> None:
        """Give the copies to the responder's account. Take none from a folder that is not root's."""
        if os.fstat(self._folder).st_uid:
            return
        folder.mkdir(mode=0o700, exist_ok=True)
        with contextlib.closing(Passwords(folder)) as copies:
            for instance_id in filter(text.is_token, os.listdir(self._folder)):
                with contextlib.suppress(OSError):
                    copies.set_once(instance_id, self.read(instance_id))
                    os.chown(_name(instance_id), uid, -1, dir_fd=copies._folder, follow_symlinks=False)

    def close(self) -> None:
        os.close(self._folder)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._folder)

    def _open(self, name: str, flags: int) -> int:
        # Root reads what the responder wrote, so a link or a FIFO must not mislead or stall it.
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o640, dir_fd=self._folder)


def _name(instance_id: str) -> str:
    return text.identifier(instance_id, "instance ID")
