"""Keeps the gateway, the attachments and their ports on the switch as planned."""

from collections.abc import Collection, Mapping

from doorstep.agent.plan import wiring
from doorstep.agent.plan.wiring import Plug
from doorstep.common.changes import Distinct, Gathered
from doorstep.common.contracts import records
from doorstep.common.model.switch import BRIDGE, Interface, Switch
from doorstep.common.ovsdb import bridge
from doorstep.common.ovsdb.local import LocalDatabase
from doorstep.common.system import links
from doorstep.common.system.gateway import Gateway


class Devices:
    """Each pass starts with `look_at`. A step whose inputs are as when it last found nothing to do is free."""

    def __init__(self, local: LocalDatabase, gateway: Gateway) -> None:
        self._local, self._gateway = local, gateway
        self._links = links.Links()
        self._broken = Gathered[Interface, Interface](
            lambda each: {each.name: each} if each.link_down or each.ofport == -1 else {}
        )
        self._mtus = Distinct[Interface, int](lambda each: [each.mtu or 0])
        self._guest_bridges = Distinct[Interface, str](
            lambda each: [each.bridge] if records.FACTS_KEY in each.port_external_ids else []
        )
        self._switch = Switch({}, {}, {}, {})
        self._datapath_type = "system"
        # It never falls, so that a port that comes and goes does not resize every link each time.
        self._largest_mtu = 0
        self._all_added: object = None
        self._all_removed: object = None

    def look_at(self, switch: Switch) -> None:
        self._switch, self._datapath_type = switch, self._guests_datapath_type(switch)
        self._largest_mtu = max([self._largest_mtu, *self._mtus.follow(switch.interfaces)])
        for name in self._broken.follow(switch.own_interfaces):
            self._links.doubt(wiring.veth_ends(name))
            if name == wiring.GATEWAY_PORT:
                self._gateway.doubt()

    def ensure_gateway(self) -> None:
        self._gateway.ensure(self._datapath_type, self._link_mtu(), self._release)

    def add_links(self, veths: Mapping[str, str]) -> None:
        self._links.add(veths, self._link_mtu(), self._release)

    def add_ports(self, plugs: Mapping[str, Plug]) -> None:
        inputs = plugs, self._switch.own_interfaces, self._switch.bridges, self._datapath_type
        if inputs == self._all_added:
            return
        if operations := bridge.additions(self._switch, plugs, self._datapath_type):
            self._local.database.transact(operations)
        else:
            self._all_added = inputs

    def keep_only(self, veths: Mapping[str, str], plugs: Mapping[str, Plug]) -> None:
        present = self._switch.own_interfaces
        if (plugs, present) != self._all_removed:
            unwanted = [
                each for name, each in present.items() if name not in plugs or plugs[name].bridge != each.bridge
            ]
            if unwanted:
                self._local.database.transact(bridge.removals(self._switch, unwanted))
            else:
                self._all_removed = plugs, present
        self._links.keep_only(veths)

    def _link_mtu(self) -> int:
        return links.link_mtu(self._datapath_type, self._largest_mtu)

    def _release(self, names: Collection[str]) -> None:
        """Takes links that have gone off the switch, before they are made again."""
        switch = self._local.switch()
        if switch and (dead := [switch.own_interfaces[name] for name in names if name in switch.own_interfaces]):
            bridge.release(self._local.database, switch, dead)

    def _guests_datapath_type(self, switch: Switch) -> str:
        """A patch port cannot leave its datapath."""
        served = min(self._guest_bridges.follow(switch.interfaces), default=BRIDGE)
        bridges = switch.bridges
        found = bridges.get(switch.integration_bridge) or bridges.get(served) or next(iter(bridges.values()), None)
        return found.datapath_type if found else switch.external_ids.get("ovn-bridge-datapath-type", "system")
