"""Add up what each project has used of each channel, over all of HAProxy's workers."""

import contextlib
import re
import threading
from collections.abc import Mapping

from doorstep.common.contracts.proxy import USAGE_TABLE
from doorstep.common.contracts.table import Usage
from doorstep.common.errors import HostError
from doorstep.hypervisor.haproxy_master import Master

_ENTRY = re.compile(r" key=(\S+) .*conn_cnt=(\d+) bytes_in_cnt=(\d+) bytes_out_cnt=(\d+)")


class UsageTotals:
    """A worker's counts go with it, and an idle entry expires, so each reading adds what is new since the last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: dict[str, Usage] = {}
        self._last: dict[object, Mapping[str, Usage]] = {}

    def read(self, master: Master, of_responder: Mapping[str, Usage] | None) -> dict[str, Usage]:
        """Return the totals by PROJECT/LISTENER."""
        with self._lock:
            if of_responder is not None:
                self._add("responder", of_responder)
            with contextlib.suppress(HostError):
                workers = master.processes().workers
                for worker in workers:
                    found = _ENTRY.findall(master.ask(f"show table {USAGE_TABLE}", worker))
                    self._add(worker, {key: Usage(*map(int, counts)) for key, *counts in found})
                self._last = {key: each for key, each in self._last.items() if key in ("responder", *workers)}
            return dict(self._totals)

    def _add(self, source: object, counts: Mapping[str, Usage]) -> None:
        last, self._last[source] = self._last.get(source, {}), counts
        for key, now in counts.items():
            before = last[key] if key in last and all(map(int.__le__, last[key], now)) else Usage()
            total = self._totals.get(key, Usage())
            self._totals[key] = Usage(*(t + n - b for t, n, b in zip(total, now, before, strict=True)))
