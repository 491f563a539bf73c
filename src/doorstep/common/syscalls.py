"""Make the system calls that `os` lacks in a Python built for old systems, such as conda-forge's."""

import ctypes
import os

# Linux gives its newer calls one number on all architectures but Alpha and MIPS. glibc wraps these only from 2.36.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN, _PIDFD_GETFD = 424, 434, 438
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def malloc_trim() -> None:
    _libc.malloc_trim(0)


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _syscall(_PIDFD_OPEN, pid, 0)


def pidfd_getfd(descriptor: int, number: int) -> int:
    return _syscall(_PIDFD_GETFD, descriptor, number, 0)


def pidfd_send_signal(descriptor: int, number: int) -> None:
    _syscall(_PIDFD_SEND_SIGNAL, descriptor, number, 0, 0)


def _syscall(*arguments: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, arguments)))


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
