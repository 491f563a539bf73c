"""Before it has a snapshot, an agent only takes flows away. It goes by the last report and the local switch."""

from collections.abc import Mapping

from msgspec import Struct

from doorstep.agent.plan.tripwires import Guarded, Tripwire, plan_tripwires
from doorstep.common.contracts.report import PlannedPort, Report
from doorstep.common.model.cache import PortCache
from doorstep.common.model.switch import Switch


class Standby(Struct, frozen=True):
    # Flows with the first cookies still have their guest, and those with the second have lost it.
    kept: set[int]
    lost: set[int]
    tripwires: Mapping[str, Tripwire]


def plan_standby(last: Report, switch: Switch) -> Standby:
    ports = last.planned
    unplugged = [each for each in ports if _is_unplugged(each, switch)]
    # A subport goes with its parent, and one of a VM's ports may have flows for another's MAC.
    gone = {each.port_id for each in unplugged}
    vms = {each.instance_id for each in unplugged if each.vouched}
    lost = [p for p in ports if p.port_id in gone or p.parent_port_id in gone or (p.vouched and p.instance_id in vms)]
    lost_ids = {each.port_id for each in lost}
    kept = [each for each in ports if each.port_id not in lost_ids]
    guarded = [Guarded(p.port_id, p.interface, p.mac, p.bridge_port) for p in kept if p.interface]
    strangers = switch.interfaces.keys() - {each.interface for each in last.ports}
    return Standby(_cookies(kept), _cookies(lost), plan_tripwires(guarded, switch, strangers, PortCache()))


def _is_unplugged(port: PlannedPort, switch: Switch) -> bool:
    if port.interface is None:
        return False
    found = switch.interfaces.get(port.interface)
    return found is None or found.iface_id != port.port_id or (found.vm_id or "").lower() not in ("", port.instance_id)


def _cookies(ports: list[PlannedPort]) -> set[int]:
    return {int(cookie, 16) for port in ports for cookie in port.flows.cookies}
