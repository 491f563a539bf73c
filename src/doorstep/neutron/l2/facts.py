"""Work out a port's facts from the objects that Neutron pushes to the OVS agent's cache."""

import calendar
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from neutron.api.rpc.callbacks import resources
from neutron.api.rpc.handlers import resources_rpc
from neutron_lib import constants
from neutron_lib import context as neutron_context
from oslo_config import cfg

from doorstep.common.contracts.records import PortFacts, SubportFacts
from doorstep.neutron.l2.local_ovsdb import TrunkBridge
from doorstep.neutron.l2.unused_gateways import UnusedGateways


class FactFinder:
    def __init__(self, cache: Any, gateways: UnusedGateways) -> None:
        self._cache = cache
        self._gateways = gateways
        # This maps a parent port to its bridge, and to the trunk that Neutron gave while the bridge was like that.
        self._trunks: dict[str, tuple[TrunkBridge, Any]] = {}
        self._trunk_bridges: Mapping[str, TrunkBridge] = {}
        self._parents: dict[str, str] = {}
        self._read_before: set[str] = set()
        self._read_now: set[str] = set()

    def depends_on(self, resource_id: str) -> bool:
        return resource_id in self._read_now or resource_id in self._read_before

    @contextmanager
    def one_pass(self, trunk_bridges: Mapping[str, TrunkBridge]) -> Iterator[None]:
        self._trunk_bridges = trunk_bridges
        self._parents = {
            port_id: parent_id for parent_id, bridge in trunk_bridges.items() for port_id, _ in bridge.subports
        }
        self._trunks = {parent_id: known for parent_id, known in self._trunks.items() if parent_id in trunk_bridges}
        self._read_before = self._read_now
        self._read_now = set()
        yield
        self._read_before = set()

    def unused_gateways(self, port_id: str) -> tuple[str, ...] | None:
        """Return the unused gateways of the port's subnets, or None if they are not known yet."""
        port = self._get(resources.PORT, port_id)
        network = self._get(resources.NETWORK, port.network_id) if port else None
        return self._gateways.unused(network, port) if network else ()

    def facts(self, port_id: str) -> PortFacts | None:
        """Return the facts that the agent's cache has of the port, or None if it is no guest of this host."""
        port = self._get(resources.PORT, port_id)
        if port is None or port.device_owner.startswith(constants.DEVICE_OWNER_NETWORK_PREFIX):
            return None
        # In a live migration a subport's binding follows its parent's only after the switch-over.
        parent_id = self._parents.get(port_id)
        if not _is_bound_here(self._get(resources.PORT, parent_id) if parent_id else port):
            return None
        network = self._get(resources.NETWORK, port.network_id)
        trunk = self._trunk(port_id)
        subports = sorted(trunk.sub_ports, key=lambda subport: subport.segmentation_id) if trunk else []
        arriving = not parent_id and not _is_active_here(port)
        return PortFacts(
            port_id=port_id,
            project_id=port.project_id,
            network_id=port.network_id,
            mac=_mac(port),
            cidrs=self._cidrs(port),
            device_id=port.device_id,
            admin_state_up=port.admin_state_up,
            mtu=network.mtu if network else None,
            trunk_id=trunk.id if trunk else None,
            subports=tuple(self._subport(subport) for subport in subports),
            parent_port_id=parent_id,
            network_is_foreign=network is None or network.project_id != port.project_id,
            arriving=arriving,
            created_at=calendar.timegm(port.created_at.utctimetuple()) if arriving and port.created_at else None,
        )

    def _get(self, kind: str, resource_id: str) -> Any:
        self._read_now.add(resource_id)
        # The flag keeps the agent from taking a first fetch for an update, and wiring the port again.
        return self._cache.get_resource_by_id(kind, resource_id, agent_restarted=True)

    def _cidrs(self, port: Any) -> tuple[str, ...]:
        cidrs = []
        for fixed in sorted(port.fixed_ips, key=lambda fixed: fixed.ip_address):
            # A subnet can be deleted just before its addresses leave the port.
            if subnet := self._get(resources.SUBNET, fixed.subnet_id):
                cidrs.append(f"{fixed.ip_address}/{subnet.cidr.prefixlen}")
        return tuple(cidrs)

    def _trunk(self, port_id: str) -> Any:
        # Subports are wired one at a time. Asking Neutron gives a booting guest the whole list.
        bridge = self._trunk_bridges.get(port_id)
        if bridge is None:
            return None
        known_bridge, trunk = self._trunks.get(port_id, (None, None))
        if bridge != known_bridge:
            context = neutron_context.get_admin_context_without_session()
            try:
                trunk = resources_rpc.ResourcesPullRpcApi().pull(context, resources.TRUNK, port_id)
            except resources_rpc.ResourceNotFound:
                trunk = None
            self._trunks[port_id] = bridge, trunk
        return trunk

    def _subport(self, subport: Any) -> SubportFacts:
        port = self._get(resources.PORT, subport.port_id)
        if port is None:
            return SubportFacts(subport.port_id, subport.segmentation_id)
        network = self._get(resources.NETWORK, port.network_id)
        return SubportFacts(
            port_id=subport.port_id,
            vlan=subport.segmentation_id,
            mac=_mac(port),
            network_id=port.network_id,
            cidrs=self._cidrs(port),
            mtu=network.mtu if network else None,
        )


def _is_bound_here(port: Any) -> bool:
    """Return whether the port is bound to this host, or is being live-migrated to it."""
    bindings = port.bindings if port else ()
    return any(cfg.CONF.host in (each.host, (each.profile or {}).get("migrating_to")) for each in bindings)


def _is_active_here(port: Any) -> bool:
    return any(each.host == cfg.CONF.host and each.status == constants.ACTIVE for each in port.bindings)


def _mac(port: Any) -> str:
    return int(port.mac_address).to_bytes(6, "big").hex(":")
