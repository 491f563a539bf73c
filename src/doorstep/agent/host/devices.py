"""Keep the gateway, the attachments and their ports on the switch as planned."""

from collections.abc import Collection, Mapping

from doorstep.common.contracts.devices import BRIDGE, GATEWAY_PORT, INNER_VETH, OUTER_VETH, SwitchPort
from doorstep.common.model.switch import Switch
from doorstep.hypervisor import links
from doorstep.hypervisor.gateway import Gateway
from doorstep.hypervisor.ovsdb import bridge
from doorstep.hypervisor.ovsdb.database import Database


class Devices:
    """Each pass starts with `look_at`, and works from that view of the switch."""

    def __init__(self, database: Database, gateway: Gateway) -> None:
        self._database, self._gateway = database, gateway
        self._links = links.Links()
        self._switch = Switch({}, {}, {}, {})
        self._datapath_type = "system"
        # It never falls, so that a port that comes and goes does not resize every link each time.
        self._largest_mtu = 0

    def look_at(self, switch: Switch) -> None:
        self._switch, self._datapath_type = switch, _guests_datapath_type(switch)
        self._largest_mtu = max([self._largest_mtu, *[each.mtu or 0 for each in switch.interfaces.values()]])
        for name in (name for name, each in switch.own_interfaces.items() if each.link_down or each.ofport == -1):
            self._links.recheck(name.replace(INNER_VETH, OUTER_VETH))
            if name == GATEWAY_PORT:
                self._gateway.recheck()

    def ensure_gateway(self) -> None:
        self._gateway.ensure(self._datapath_type, self._link_mtu(), self._release)

    def add_links(self, veths: Mapping[str, str]) -> None:
        self._links.add(veths, self._link_mtu(), self._release)

    def add_ports(self, ports: Mapping[str, SwitchPort]) -> None:
        if operations := bridge.additions(self._switch, ports, self._datapath_type):
            self._database.transact(operations)

    def keep_only(self, veths: Mapping[str, str], ports: Mapping[str, SwitchPort]) -> None:
        present = self._switch.own_interfaces.items()
        if unwanted := [each for name, each in present if name not in ports or ports[name].bridge != each.bridge]:
            self._database.transact(bridge.removals(self._switch, unwanted))
        self._links.keep_only(veths)

    def _link_mtu(self) -> int:
        return links.link_mtu(self._datapath_type, self._largest_mtu)

    def _release(self, names: Collection[str]) -> None:
        """Take links that have gone off the switch, before they are made again."""
        own = self._switch.own_interfaces
        if dead := [own[name] for name in names if name in own]:
            bridge.release(self._database, self._switch, dead)


def _guests_datapath_type(switch: Switch) -> str:
    """br-doorstep must be on the guests' datapath, since a patch port cannot leave it."""
    bridges = switch.bridges
    found = bridges.get(switch.integration_bridge)
    found = found or bridges.get(
        min((each.bridge for each in switch.interfaces.values() if each.facts), default=BRIDGE)
    )
    found = found or next(iter(bridges.values()), None)
    return found.datapath_type if found else switch.external_ids.get("ovn-bridge-datapath-type", "system")
