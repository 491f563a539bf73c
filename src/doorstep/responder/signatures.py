"""Choose between a guest's two signatures while the shared secret is being rotated."""

from collections.abc import Iterator

from doorstep.common.contracts.proxy import SIGNATURE_ORDER
from doorstep.responder.allowances import Allowances

# An instance may have this many requests a second refused under every signature, and can save up this many.
_REFUSALS = 0.1, 2


class Signatures:
    def __init__(self) -> None:
        self._refusals = Allowances(*_REFUSALS)

    def in_turn(self, first: str, second: str | None, first_was_sent: bool) -> Iterator[str]:
        """Yield the next signature each time that Nova refuses one."""
        if not second:
            yield first
            return
        # If both secrets are wrong, more attempts only add to Nova's load.
        order = SIGNATURE_ORDER if self._refusals.has_left(first) else SIGNATURE_ORDER[:2]
        yield from ((second, first)[each] if first_was_sent else (first, second)[each] for each in order)
        self._refusals.spend(first)
