"""Follow which channels have no backend that is up, so that the switch can refuse their connections."""

import contextlib
import threading
import time
from collections.abc import Callable

from doorstep.common.errors import HostError
from doorstep.hypervisor.haproxy_master import Master

_SECONDS, _SECONDS_PER_CHANNEL = 0.5, 0.001


class BackendWatch:
    def __init__(self, master: Master, wake: Callable[[], None]) -> None:
        self.down = frozenset[str]()
        self._master, self._wake = master, wake
        self._watched, self._has_any = frozenset[str](), threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._follow_forever, name="backends", daemon=True).start()

    def watch(self, listeners: frozenset[str]) -> None:
        self._watched = listeners
        if listeners:
            self._has_any.set()

    def _follow_forever(self) -> None:
        while self._has_any.wait():
            rows = []
            with contextlib.suppress(HostError):
                rows = self._master.statistics(backends_only=True) if self._watched else []
                down = frozenset(row["pxname"] for row in rows if row["act"] == "0") & self._watched
                if down != self.down:
                    self.down = down
                    self._wake()
            self._has_any.clear()
            self.watch(self._watched)
            time.sleep(max(_SECONDS, len(rows) * _SECONDS_PER_CHANNEL))
