"""Hold the report that ports are up, which lets Nova start their guests, until Doorstep serves them.

The wait is bounded three ways: a batch shares one time limit, a port is held once, and after a wait
runs out nothing is held until Doorstep acknowledges something new.

A port whose device does not exist yet is not held. Neutron 26 to 28.0.0 report such a port as up, and in a live
migration Nova makes the device only after that report.
"""

import logging
import threading
from collections.abc import Callable, Iterable

LOG = logging.getLogger(__name__)


class Hold:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._changed = threading.Condition()
        self._reported: set[str] = set()
        self._unready: set[str] = set()
        self._without_device: set[str] = set()
        self._acknowledgements: set[str] = set()
        self._passes_begun = 0
        self._last_pass_ended = 0
        self._is_suspended = False

    def wait(self, port_ids: Iterable[str], ask_for_pass: Callable[[], None]) -> None:
        with self._changed:
            new = set(port_ids) - self._reported
            self._reported |= new
            if not new or not self._seconds or self._is_suspended:
                return
            # A pass that is already under way may not have seen these ports.
            needed = self._passes_begun + 1
            ask_for_pass()

            def are_ready() -> bool:
                return self._last_pass_ended >= needed and new.isdisjoint(self._unready - self._without_device)

            if not self._changed.wait_for(are_ready, self._seconds):
                self._is_suspended = True
                LOG.warning(
                    "Doorstep was not ready for %d port(s) within %s s. Is `doorstep agent` running? "
                    "Ports are reported up without waiting until it answers.",
                    len(new & self._unready or new),
                    self._seconds,
                )
            # These ports are reported again when their devices appear, and can be held then.
            self._reported -= new & self._without_device

    def forget(self, port_id: str) -> None:
        with self._changed:
            self._reported.discard(port_id)

    def begin_pass(self) -> None:
        with self._changed:
            self._passes_begun += 1

    def end_pass(self, unready: set[str], without_device: set[str], acknowledgements: set[str]) -> None:
        """Record what a pass found. The first two sets have port IDs, and the last all that Doorstep has written."""
        with self._changed:
            if self._is_suspended and acknowledgements - self._acknowledgements:
                self._is_suspended = False
                LOG.info("Doorstep answers; new ports wait for it again")
            self._unready, self._without_device, self._acknowledgements = unready, without_device, acknowledgements
            self._last_pass_ended = self._passes_begun
            self._changed.notify_all()
