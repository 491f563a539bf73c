"""Find the subnet gateways that nothing uses, so that Doorstep may answer ARP requests for them.

In doubt, a gateway counts as used. A network that reaches a physical one, or is external, may have a gateway
that Neutron knows nothing of, and an allowed address pair lets its port take the address at will.

A network is surveyed when its first guest arrives. After that Neutron's pushes keep the answer true:
a port that takes a gateway counts at once, and anything else that matters asks for a new survey.
"""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import netaddr
from neutron.api.rpc.callbacks import events, resources
from neutron.api.rpc.callbacks.consumer import registry
from neutron.api.rpc.handlers import resources_rpc
from neutron_lib import constants
from neutron_lib import context as neutron_context

from doorstep.neutron.work_queue import WorkQueue

_ISOLATED_TYPES = (constants.TYPE_VXLAN, constants.TYPE_GENEVE, constants.TYPE_GRE, constants.TYPE_LOCAL)


class _Recheck(NamedTuple):
    network_id: str
    # If this is false, the ports are fetched only if the subnets' gateways turn out to have changed.
    about_ports: bool


@dataclass
class _Survey:
    network_id: str
    # The keys are subnet IDs.
    gateways: dict[str, netaddr.IPAddress]
    # This maps a port's ID to the gateways that it uses.
    users: dict[str, set[netaddr.IPAddress]] = field(default_factory=dict)

    def used_by(self, port: Any) -> set[netaddr.IPAddress]:
        addresses = [fixed.ip_address for fixed in port.fixed_ips]
        addresses += [pair.ip_address for pair in port.allowed_address_pairs or ()]
        ranges = [netaddr.IPNetwork(str(address)) for address in addresses]
        return {gateway for gateway in self.gateways.values() if any(gateway in each for each in ranges)}

    def add_user(self, port: Any) -> bool:
        """Record the gateways that the port uses, and return whether any is new.

        Pushes can overtake each other, so only a new survey frees an address.
        """
        new = self.used_by(port) - self.users.get(port.id, set())
        if new:
            self.users.setdefault(port.id, set()).update(new)
        return bool(new)

    def unused(self) -> set[netaddr.IPAddress]:
        return set(self.gateways.values()).difference(*self.users.values())


class UnusedGateways:
    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._lock = threading.Lock()
        # The keys are network IDs. A value is None until the network's first survey is done.
        self._surveys: dict[str, _Survey | None] = {}
        # The survey under way hears pushes too, so that none is missed while Neutron answers.
        self._draft: _Survey | None = None
        self._rechecks: WorkQueue[_Recheck] = WorkQueue("find out which gateways are in use", self._settle)

    def start(self) -> None:
        # The cache's events would not do, since it is silent when only a network's external flag changes.
        for kind in (resources.PORT, resources.SUBNET, resources.NETWORK):
            registry.register(self._pushed, kind)

    def unused(self, network: Any, port: Any) -> tuple[str, ...] | None:
        """Return the unused IPv4 gateways of the port's own subnets, or None if that is not known yet."""
        segments = network.segments or ()
        if not segments or any(segment.network_type not in _ISOLATED_TYPES for segment in segments):
            return ()
        with self._lock:
            if network.id not in self._surveys:
                self._rechecks.add(_Recheck(network.id, about_ports=True))
            survey = self._surveys.setdefault(network.id, None)
            if survey is None:
                return None
            own = {survey.gateways.get(fixed.subnet_id) for fixed in port.fixed_ips}
            return tuple(str(gateway) for gateway in sorted(survey.unused() & own))

    def keep_only(self, network_ids: Collection[str]) -> None:
        with self._lock:
            self._surveys = {key: survey for key, survey in self._surveys.items() if key in network_ids}

    def recheck_all(self) -> None:
        with self._lock:
            self._rechecks.add(*(_Recheck(network_id, about_ports=True) for network_id in self._surveys))

    def _settle(self, rechecks: set[_Recheck]) -> None:
        with self._lock:
            network_ids = {each.network_id for each in rechecks} & self._surveys.keys()
        for network_id in network_ids:
            subnets = _pull(resources.SUBNET, network_id=network_id, ip_version=constants.IP_VERSION_4)
            gateways = {each.id: each.gateway_ip for each in subnets if each.gateway_ip and not each.external}
            known = self._surveys.get(network_id)
            if known is None or known.gateways != gateways or _Recheck(network_id, True) in rechecks:
                self._find_users(_Survey(network_id, gateways))
                self._changed()

    def _find_users(self, draft: _Survey) -> None:
        with self._lock:
            self._draft = draft
        # Most gateways are routers', which spares fetching all of the network's ports.
        for narrowed in ({"device_owner": list(constants.ROUTER_INTERFACE_OWNERS)}, {}):
            with self._lock:
                if not draft.unused():
                    break
            ports = _pull(resources.PORT, network_id=draft.network_id, **narrowed)
            with self._lock:
                for port in ports:
                    draft.add_user(port)
        with self._lock:
            self._draft = None
            if draft.network_id in self._surveys:
                self._surveys[draft.network_id] = draft

    def _pushed(self, _context: Any, kind: str, pushed: list[Any], event: str) -> None:
        with self._lock:
            for resource in pushed:
                if event == events.DELETED:
                    self._note_deletion(resource.id)
                elif kind == resources.PORT:
                    self._note_port(resource)
                else:
                    network_id = resource.id if kind == resources.NETWORK else resource.network_id
                    if network_id in self._surveys:
                        self._rechecks.add(_Recheck(network_id, about_ports=False))

    def _note_port(self, port: Any) -> None:
        for survey in (self._surveys.get(port.network_id), self._draft):
            if survey and survey.network_id == port.network_id:
                if survey.add_user(port):
                    self._changed()
                if port.id in survey.users and survey.users[port.id] != survey.used_by(port):
                    self._rechecks.add(_Recheck(port.network_id, about_ports=True))

    def _note_deletion(self, resource_id: str) -> None:
        # A deleted resource comes with its ID alone.
        for survey in (*self._surveys.values(), self._draft):
            if survey and (resource_id in survey.users or resource_id in survey.gateways):
                self._rechecks.add(_Recheck(survey.network_id, about_ports=True))


def _pull(kind: str, **filters: object) -> list[Any]:
    context = neutron_context.get_admin_context_without_session()
    return list(resources_rpc.ResourcesPullRpcApi().bulk_pull(context, kind, filter_kwargs=filters))
