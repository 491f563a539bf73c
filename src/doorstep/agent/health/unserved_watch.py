"""Turn guests that stay unserved into troubles."""

import time
from collections import defaultdict

from doorstep.agent.plan.host import Plan
from doorstep.agent.plan.unserved import unserved_guests
from doorstep.agent.snapshot import Skipped
from doorstep.common.contracts.troubles import Trouble
from doorstep.common.model import text
from doorstep.common.model.switch import Switch

# Every port passes through such a state as it comes and goes.
_GRACE_SECONDS = 5.0


class UnservedWatch:
    def __init__(self) -> None:
        self.overdue: tuple[Skipped, ...] = ()
        self._looked_at: tuple[Plan | None, Switch | None] = None, None
        self._since: dict[str, float] = {}
        self._guests: dict[str, Skipped] = {}

    def follow(self, plan: Plan | None, switch: Switch | None, driver: str | None) -> None:
        now = time.monotonic()
        if plan and switch and (plan is not self._looked_at[0] or switch is not self._looked_at[1]):
            self._looked_at = plan, switch
            self._guests = unserved_guests(plan.ports, plan.skipped, switch, driver)
            self._since = {port_id: self._since.get(port_id, now) for port_id in self._guests}
        self.overdue = tuple(self._guests[each] for each, since in self._since.items() if now - since >= _GRACE_SECONDS)

    def troubles(self) -> list[Trouble]:
        by_fault = defaultdict(list)
        for guest in self.overdue:
            if guest.fault:
                by_fault[guest.fault].append(guest)
        return [
            Trouble(code, f"guests are not served ({len(each)}), as on {text.shown(each[0].port_id)}: {each[0].reason}")
            for code, each in by_fault.items()
        ]
