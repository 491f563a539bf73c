"""The responder takes updates, and tells its counters, over its control socket."""

import socket

import msgspec

from doorstep.common.contracts import paths
from doorstep.common.contracts.table import Counters, Update
from doorstep.common.errors import HostError
from doorstep.hypervisor.state import StateDirectory

ANSWER_SECONDS = 1.0
_MOST_ANSWER_BYTES = 2**20


def send(connection: socket.socket, update: Update) -> Counters:
    """Raise OSError unless the responder confirms the update."""
    connection.settimeout(ANSWER_SECONDS)
    connection.sendall(update.encode())
    with connection.makefile("rb") as answers:
        try:
            return msgspec.json.decode(answers.readline(_MOST_ANSWER_BYTES), type=Counters)
        except msgspec.DecodeError:
            raise ConnectionResetError from None


def counters(directory: StateDirectory) -> Counters:
    try:
        with directory.connect(paths.RESPONDER_SOCKET, ANSWER_SECONDS) as connection:
            return send(connection, Update())
    except OSError:
        raise HostError("the responder does not answer") from None
