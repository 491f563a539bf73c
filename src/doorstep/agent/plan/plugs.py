"""Tie each guest's slots to the plug that it was seen with.

The tie is stored in the port's own row, which goes when the port does. So an agent that starts while the Southbound
database is away still knows which of the switch's flows have their guest.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping

from doorstep.agent.plan.ports import PortPlan
from doorstep.common.contracts import records
from doorstep.common.contracts.devices import MetadataPort
from doorstep.common.errors import InputError
from doorstep.common.model.cache import PortCache
from doorstep.common.model.switch import Switch


def plugs_of(ports: Iterable[PortPlan], switch: Switch) -> dict[str, str]:
    """Return the plugs that these ports are served through, by interface."""
    names = {name for each in ports for name in (each.port.interface, each.port.nic and each.port.nic.tap)}
    return {name: each.plug for name, each in switch.interfaces.items() if name in names}


def slot_records(ports: Mapping[str, PortPlan], switch: Switch, cache: PortCache) -> dict[str, str]:
    """Return each interface's record. The ovs driver needs none, since its facts are in the rows already."""
    carried = defaultdict(list)
    for each in ports.values():
        carrier = ports.get(each.port.parent_port_id or each.port.port_id)
        if carrier and isinstance(each.port.ingress, MetadataPort) and not each.port.rests_on_southbound:
            carried[carrier.port.interface].append(each)
    found = {
        name: cache.get(name, _record, interface.plug, carried[name])
        for name, interface in switch.interfaces.items()
        if name in carried
    }
    cache.end_pass()
    return found


def _record(plug: str, ports: Iterable[PortPlan]) -> str:
    return records.encode({"plug": plug, "owners": sorted(slot.owner for each in ports for slot in each.slots)})


def owners_in(record: str | None, plug: str) -> set[int]:
    """Return the owners of the slots that the record has for this very plug."""
    with contextlib.suppress(InputError, KeyError, TypeError):
        found = records.decode(record or "", records.SLOTS_KEY)
        return set(found["owners"] if found["plug"] == plug else ())
    return set()
