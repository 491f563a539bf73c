"""Write HAProxy's lines, and those of UDP flows, to the access log, up to each VM's share of them."""

import os
import re
import socket
import time

from doorstep.common.contracts.proxy import Resource
from doorstep.responder.allowances import LIMITED, Allowances
from doorstep.responder.answers import complain
from doorstep.responder.table import LiveTable

# A VM can save up this many seconds of lines.
BURST_SECONDS = 30
_BATCH = 64
# No text of the guest's comes before this field.
_PORT = re.compile(rb" port=(\S*)")


class AccessLog:
    def __init__(self, known: LiveTable, source: socket.socket, target: int) -> None:
        self._table, self._source, self._target = known, source, target
        self._lines = Allowances(0, 0)
        source.setblocking(False)

    def copy(self) -> None:
        for _ in range(_BATCH):
            try:
                line = self._source.recv(4096).rstrip(b"\n")
            except OSError:
                return
            # HAProxy sends its own notices here too.
            if line.startswith(b"service="):
                self.write(line)

    def write(self, line: bytes, is_guests: bool = True) -> None:
        """A caller's line is outside the VM's share, so that a guest cannot crowd it out."""
        try:
            if not is_guests or self._admits(line):
                os.write(self._target, time.strftime("%Y-%m-%dT%H:%M:%SZ ", time.gmtime()).encode() + line + b"\n")
        except OSError as error:
            complain(f"the access log lost a line: {error.strerror}")

    def _admits(self, line: bytes) -> bool:
        rate = self._table.settings.access_log_lines
        if not rate:
            return True
        if rate != self._lines.rate:
            self._lines = Allowances(rate, rate * BURST_SECONDS)
        found = _PORT.search(line)
        port_id = found[1].decode(errors="replace") if found else ""
        share = self._table.shares.get(port_id, port_id)
        is_admitted = self._lines.take(share)
        LIMITED[Resource.ACCESS_LOG] += not is_admitted
        return is_admitted
