"""Keep the datagrams that wait for the lease, up to a share for each VM."""

from collections import Counter
from collections.abc import Callable

_BYTES_PER_VM = 2**17
# Keeping a datagram takes about this much beyond its payload.
_OVERHEAD_BYTES = 256


class Backlog:
    def __init__(self) -> None:
        self._deliveries: list[Callable[[], object]] = []
        self._bytes: Counter[str] = Counter()

    def add(self, share: str, size: int, deliver: Callable[[], object]) -> bool:
        """Return False if the VM has no room left."""
        if self._bytes[share] >= _BYTES_PER_VM:
            return False
        self._bytes[share] += size + _OVERHEAD_BYTES
        self._deliveries.append(deliver)
        return True

    def deliver(self) -> None:
        deliveries, self._deliveries = self._deliveries, []
        self._bytes.clear()
        for deliver in deliveries:
            deliver()
