"""Tell systemd how the agent is doing. Under any other service manager this does nothing."""

import contextlib
import os
import socket
import time

# With a database away there is no plan, but the services run from their files, and the boot must go on.
_MOST_STARTUP_SECONDS = 20.0
_WATCHDOG_SECONDS = 5.0


class Notifier:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._has_watchdog = "WATCHDOG_USEC" in os.environ
        self._ready_due: float | None = time.monotonic() + _MOST_STARTUP_SECONDS
        self._watchdog_due = 0.0
        self._status = ""

    def update(self, in_sync: bool, status: str) -> None:
        if not self._address:
            return
        now, lines = time.monotonic(), []
        if status != self._status:
            self._status = status
            lines.append(f"STATUS={' '.join(status.split())}")
        if self._ready_due is not None and (in_sync or now >= self._ready_due):
            self._ready_due = None
            lines.append("READY=1")
        if self._has_watchdog and now >= self._watchdog_due:
            self._watchdog_due = now + _WATCHDOG_SECONDS
            lines.append("WATCHDOG=1")
        if lines:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.settimeout(1)
                channel.sendto("\n".join(lines).encode(errors="replace"), self._address)
