"""Find the running guests that go without metadata through no fault of their own. No I/O."""

from collections.abc import Container, Mapping

from doorstep.agent.snapshot import Skipped
from doorstep.common.contracts.troubles import Code
from doorstep.common.model.switch import Switch

_NO_FACTS = "its interface has no facts; enable the `doorstep` extension of the OVS agent, or run `doorstep port add`"
_TRUNK_BRIDGE = "tbr-"


def unserved_guests(
    planned: Container[str], skipped: Mapping[str, Skipped], switch: Switch, driver: str | None
) -> dict[str, Skipped]:
    """Return them by port ID, each with its `fault`."""
    running = {name: each for name, each in switch.interfaces.items() if each.vm_id and each.is_open}
    found = {port_id: each for port_id, each in skipped.items() if each.fault and each.interface in running}
    if driver == "ovs":
        for each in running.values():
            is_neutrons = each.bridge == switch.integration_bridge or each.bridge.startswith(_TRUNK_BRIDGE)
            port_id = (each.iface_id or "").lower()
            # A trunk's facts are on its patch port, not on its VM's interface.
            if is_neutrons and port_id and each.facts is None and port_id not in planned and port_id not in skipped:
                found[port_id] = Skipped(port_id, _NO_FACTS, each.vm_id, each.name, fault=Code.FACTS_MISSING)
    return found
