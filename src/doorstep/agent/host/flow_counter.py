"""Ask a bridge how many flows it has, over a connection that also shows a switch's restart.

This is the only OpenFlow that Doorstep speaks itself: it runs every second, and starting
ovs-ofctl that often would keep an idle host busy.
"""

import socket
import struct
from pathlib import Path

_VERSION_1_3 = 4
_HELLO, _ERROR, _ECHO_REQUEST, _ECHO_REPLY, _MULTIPART_REQUEST, _MULTIPART_REPLY = 0, 1, 2, 3, 18, 19
_AGGREGATE = 2
_ANY = 0xFFFFFFFF
_HEADER = struct.Struct("!BBHI")
_EMPTY_MATCH = struct.pack("!HH4x", 1, 4)
# This is followed by the 64 bits that the field `metadata` must have.
_METADATA_MATCH = struct.pack("!HHHBB", 1, 16, 0x8000, 2 << 1, 8)
_COUNT_OFFSET = 32


class FlowCounter:
    """Its methods raise OSError when the connection is lost."""

    def __init__(self, path: Path, cookie: int | None) -> None:
        selection = (cookie, 2**64 - 1) if cookie is not None else (0, 0)
        self._question = struct.pack("!HH4xB3xII4xQQ", _AGGREGATE, 0, 0, _ANY, _ANY, *selection)
        self._received = b""
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.setblocking(False)
            self._socket.connect(str(path))
            self._send(_HELLO, 0)
        except OSError:
            self.close()
            raise

    def ask(self, serial: int, metadata: int | None = None) -> None:
        """Count all the flows, or those that match this metadata."""
        match = _EMPTY_MATCH if metadata is None else _METADATA_MATCH + metadata.to_bytes(8)
        self._send(_MULTIPART_REQUEST, serial, self._question + match)

    def answers(self) -> list[tuple[int, int]]:
        """Return (serial, count of flows in table 0) for each answer that has arrived."""
        try:
            data = self._socket.recv(65536)
        except BlockingIOError:
            return []
        if not data:
            raise ConnectionResetError("the switch closed the connection")
        self._received += data
        answers = []
        while len(self._received) >= _HEADER.size:
            _, kind, length, serial = _HEADER.unpack_from(self._received)
            if len(self._received) < length:
                break
            message, self._received = self._received[:length], self._received[max(length, _HEADER.size) :]
            if kind == _ECHO_REQUEST:
                self._send(_ECHO_REPLY, serial, message[_HEADER.size :])
            elif kind == _MULTIPART_REPLY:
                answers.append((serial, struct.unpack_from("!I", message, _COUNT_OFFSET)[0]))
            elif kind == _ERROR:
                raise ConnectionRefusedError("the bridge does not allow OpenFlow 1.3")
        return answers

    def close(self) -> None:
        self._socket.close()

    def _send(self, kind: int, serial: int, body: bytes = b"") -> None:
        self._socket.sendall(_HEADER.pack(_VERSION_1_3, kind, _HEADER.size + len(body), serial) + body)
