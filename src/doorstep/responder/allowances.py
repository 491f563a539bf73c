"""Token buckets for what a VM or the host may use in a second, and counts of the limits that were reached."""

import time
from collections import Counter

LIMITED: dict[str, int] = Counter()
_FORGET_SECONDS = 60.0


class Allowances:
    """Each key earns `rate` a second, and can save up to `burst`."""

    def __init__(self, rate: float, burst: float) -> None:
        self.rate, self._burst = rate, burst
        # Each key's bucket is full again at this time. A full one needs no entry.
        self._full_at: dict[str, float] = {}
        self._forget_at = 0.0

    def has_left(self, key: str = "") -> bool:
        return (self._full_at.get(key, 0.0) - time.monotonic()) * self.rate <= self._burst - 1

    def take(self, key: str) -> bool:
        """Spend one, if there is one."""
        if has_left := self.has_left(key):
            self.spend(key)
        return has_left

    def spend(self, key: str = "") -> None:
        """An empty bucket stays empty, and runs up no debt."""
        now = time.monotonic()
        if now >= self._forget_at:
            self._forget_at = now + _FORGET_SECONDS
            self._full_at = {each: at for each, at in self._full_at.items() if at > now}
        self._full_at[key] = min(max(self._full_at.get(key, now), now) + 1 / self.rate, now + self._burst / self.rate)
