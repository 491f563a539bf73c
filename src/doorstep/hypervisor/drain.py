"""Let HAProxy stop without resetting a connection.

Closing a listener resets each connection that it has answered and HAProxy has not yet accepted. So the
listeners first stop answering, and guests repeat those attempts until the next HAProxy is there.
"""

import contextlib
import ctypes
import errno
import os
import socket
import struct
import time

from doorstep.common import syscalls
from doorstep.hypervisor import commands

_ATTACH_FILTER = 26
# This classic BPF loads the TCP flags, keeps SYN and ACK, and drops a segment that has only SYN.
_PROGRAM = ((0x30, 0, 0, 13), (0x54, 0, 0, 0x12), (0x15, 0, 1, 0x02), (0x06, 0, 0, 0), (0x06, 0, 0, 0xFFFFFFFF))
# A guest that never finishes its handshake must not hold up the stop.
_HANDSHAKE_SECONDS = 2.0


def silence_listeners(pid: int) -> None:
    """The filter ends with its socket, so nothing has to undo this."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in _PROGRAM))
    with open(syscalls.pidfd_open(pid), "rb", buffering=0) as process:
        for name in os.listdir(f"/proc/{pid}/fd"):
            # Connections come and go meanwhile.
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(f"/proc/{pid}/fd/{name}").startswith("socket:"):
                    _filter(process.fileno(), int(name), struct.pack("HP", len(_PROGRAM), ctypes.addressof(code)))


def _filter(process: int, number: int, program: bytes) -> None:
    try:
        found = socket.socket(fileno=syscalls.pidfd_getfd(process, number))
    except OSError as error:
        if error.errno in (errno.EBADF, errno.ENOTSOCK):
            return
        raise
    with found:
        if found.proto == socket.IPPROTO_TCP and found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            found.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, program)


def wait_for_handshakes(namespace: str) -> None:
    deadline = time.monotonic() + _HANDSHAKE_SECONDS
    while time.monotonic() < deadline:
        sockets = commands.run(["ss", "-Htn", "state", "syn-recv", "state", "listening"], namespace=namespace)
        if all(line.split()[:2] == ["LISTEN", "0"] for line in sockets.splitlines()):
            return
        time.sleep(0.01)
