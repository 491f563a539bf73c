"""Root uses no path that another account could have turned elsewhere."""

import os
import stat
from pathlib import Path


def only_root_controls(path: Path) -> bool:
    """Say whether no other account can replace the path or a folder above it. The path need not exist yet."""
    real = Path(os.path.realpath(path))
    for each in {path, real, *path.parents, *real.parents}:
        try:
            found = each.lstat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        shared = found.st_mode & (stat.S_IWOTH | (stat.S_IWGRP if found.st_gid else 0))
        if found.st_uid or (shared and stat.S_ISDIR(found.st_mode) and not found.st_mode & stat.S_ISVTX):
            return False
    return True


def is_roots_folder(path: Path) -> bool:
    try:
        found = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == 0


def open_log(path: Path) -> int:
    """Open a file to append to. Where another account may write, refuse any link on the way to it."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
    if only_root_controls(path.parent) and not path.parent.stat().st_mode & stat.S_ISVTX:
        return os.open(path, flags, 0o640)
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        if os.readlink(f"/proc/self/fd/{folder}") == str(path.parent):
            descriptor = os.open(path.name, flags | os.O_NOFOLLOW, 0o640, dir_fd=folder)
            if os.fstat(descriptor).st_nlink == 1:
                return descriptor
            os.close(descriptor)
    finally:
        os.close(folder)
    raise PermissionError(0, "it is reached through a link, in a folder that is not root's alone")
