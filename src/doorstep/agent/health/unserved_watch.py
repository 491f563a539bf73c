"""Turn guests that stay unserved into troubles."""

from collections import defaultdict

from doorstep.agent.plan.host import Plan
from doorstep.agent.plan.unserved import unserved_guests
from doorstep.agent.snapshot import Skipped
from doorstep.common.contracts.troubles import Trouble
from doorstep.common.model import text
from doorstep.common.model.switch import Switch
from doorstep.health.tracker import Tracker


class UnservedWatch:
    def __init__(self, tracker: Tracker) -> None:
        self.overdue: tuple[Skipped, ...] = ()
        self._looked_at: tuple[Plan | None, Switch | None] = None, None
        self._tracker = tracker
        self._guests: dict[str, Skipped] = {}

    def follow(self, plan: Plan | None, switch: Switch | None, driver: str | None) -> None:
        if plan and switch and (plan is not self._looked_at[0] or switch is not self._looked_at[1]):
            self._looked_at = plan, switch
            self._guests = unserved_guests(plan.ports, plan.skipped, switch, driver)
        lasting = self._tracker.lasting("ports", {port_id: each.fault for port_id, each in self._guests.items()})
        self.overdue = tuple(map(self._guests.__getitem__, lasting))

    def troubles(self) -> list[Trouble]:
        by_fault = defaultdict(list)
        for guest in self.overdue:
            if guest.fault:
                by_fault[guest.fault].append(guest)
        return [
            Trouble(code, f"guests are not served ({len(each)}), as on {text.shown(each[0].port_id)}: {each[0].reason}")
            for code, each in by_fault.items()
        ]
