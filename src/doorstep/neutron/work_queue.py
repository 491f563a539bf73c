"""Do pending work on a background thread, so that Neutron's own threads never wait for it."""

import logging
import random
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

LOG = logging.getLogger(__name__)

Item = TypeVar("Item", bound=Hashable)
_FIRST_RETRY_SECONDS = 0.5


class WorkQueue(Generic[Item]):
    """The queue calls `work` with all the items that were added since its last success.

    After a failure it tries again when more is added, or after a pause that grows to `longest_pause`.
    """

    def __init__(self, purpose: str, work: Callable[[set[Item]], None], longest_pause: float = 30) -> None:
        self._purpose = purpose
        self._work = work
        self.longest_pause = longest_pause
        self._pending: set[Item] = set()
        self._lock = threading.Lock()
        self._added = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, *items: Item) -> None:
        with self._lock:
            self._pending.update(items)
            self._added.set()
            # The thread starts on demand, because a thread does not survive the fork of a Neutron worker.
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name="doorstep", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        pause: float | None = None
        while True:
            self._added.wait(pause and pause * random.uniform(0.5, 1))
            with self._lock:
                self._added.clear()
                items, self._pending = self._pending, set()
            try:
                if items:
                    self._work(items)
            except Exception as error:
                level = logging.DEBUG if pause else logging.WARNING
                LOG.log(level, "Doorstep could not %s, and keeps trying: %r", self._purpose, error)
                LOG.debug("The failure in detail", exc_info=True)
                pause = min(pause * 2, self.longest_pause) if pause else _FIRST_RETRY_SECONDS
                with self._lock:
                    self._pending |= items
            else:
                if pause:
                    LOG.info("Doorstep can %s again", self._purpose)
                pause = None
