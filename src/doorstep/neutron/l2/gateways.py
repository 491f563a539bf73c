"""Which gateway addresses nothing holds, so that Doorstep may answer ARP requests for them.

Any doubt counts as held. A network that reaches a physical one, or is external, may have a gateway
that Neutron knows nothing of, and an allowed address pair lets its port take the address at will.

A network is surveyed when its first guest arrives. After that Neutron's pushes keep the answer true:
a port that takes a gateway counts at once, and anything else that matters asks for a new survey.
"""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import netaddr
from neutron.api.rpc.callbacks import events, resources
from neutron.api.rpc.callbacks.consumer import registry
from neutron.api.rpc.handlers import resources_rpc
from neutron_lib import constants
from neutron_lib import context as neutron_context

_ISOLATED_TYPES = (constants.TYPE_VXLAN, constants.TYPE_GENEVE, constants.TYPE_GRE, constants.TYPE_LOCAL)


@dataclass
class _Survey:
    # By subnet ID.
    gateways: dict[str, netaddr.IPAddress] = field(default_factory=dict)
    # By port ID, the gateways that it holds.
    holders: dict[str, set[netaddr.IPAddress]] = field(default_factory=dict)
    is_in_doubt: bool = False

    def held_by(self, port: Any) -> set[netaddr.IPAddress]:
        claims = [fixed.ip_address for fixed in port.fixed_ips]
        claims += [pair.ip_address for pair in port.allowed_address_pairs or ()]
        ranges = [netaddr.IPNetwork(str(claim)) for claim in claims]
        return {gateway for gateway in self.gateways.values() if any(gateway in each for each in ranges)}

    def unheld(self) -> set[netaddr.IPAddress]:
        return set(self.gateways.values()).difference(*self.holders.values())


class Gateways:
    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._lock = threading.Lock()
        self._surveys: dict[str, _Survey] = {}

    def start(self) -> None:
        # Not the cache's events: it is silent when only a network's external flag changes.
        for kind in (resources.PORT, resources.SUBNET, resources.NETWORK):
            registry.register(self._pushed, kind)

    def unused(self, network: Any, port: Any) -> tuple[str, ...]:
        """The unused IPv4 gateways of the port's own subnets."""
        segments = network.segments or ()
        if not segments or any(segment.network_type not in _ISOLATED_TYPES for segment in segments):
            return ()
        survey = self._surveys.get(network.id)
        if survey is None or survey.is_in_doubt:
            survey = self._survey(network.id)
        with self._lock:
            own = {survey.gateways.get(fixed.subnet_id) for fixed in port.fixed_ips}
            return tuple(str(gateway) for gateway in sorted(survey.unheld() & own))

    def keep_only(self, network_ids: Collection[str]) -> None:
        with self._lock:
            self._surveys = {key: survey for key, survey in self._surveys.items() if key in network_ids}

    def doubt_all(self) -> None:
        with self._lock:
            for survey in self._surveys.values():
                survey.is_in_doubt = True

    def _survey(self, network_id: str) -> _Survey:
        survey = _Survey()
        # Listed first, so that no push is missed while Neutron answers.
        with self._lock:
            self._surveys[network_id] = survey
        try:
            subnets = _pull(resources.SUBNET, network_id=network_id, ip_version=constants.IP_VERSION_4)
            survey.gateways = {s.id: s.gateway_ip for s in subnets if s.gateway_ip and not s.external}
            # Most gateways are routers', which spares fetching all of the network's ports.
            for narrowed in ({"device_owner": list(constants.ROUTER_INTERFACE_OWNERS)}, {}):
                with self._lock:
                    if not survey.unheld():
                        break
                ports = _pull(resources.PORT, network_id=network_id, **narrowed)
                with self._lock:
                    for port in ports:
                        if held := survey.held_by(port):
                            survey.holders.setdefault(port.id, set()).update(held)
        except Exception:
            survey.is_in_doubt = True
            raise
        return survey

    def _pushed(self, _context: Any, kind: str, pushed: list[Any], event: str) -> None:
        with self._lock:
            changes = [self._note(kind, each, event == events.DELETED) for each in pushed]
        if any(changes):
            self._changed()

    def _note(self, kind: str, resource: Any, is_deleted: bool) -> bool:
        """Whether the push changes anything. A deleted resource comes with its ID alone."""
        if is_deleted:
            affected = (
                s for s in self._surveys.values() if resource.id in s.holders or resource.id in s.gateways
            )
            survey = next(affected, None)
        else:
            survey = self._surveys.get(resource.id if kind == resources.NETWORK else resource.network_id)
        if survey is None:
            return False
        if kind == resources.PORT and not is_deleted:
            before, now = survey.holders.get(resource.id, set()), survey.held_by(resource)
            if now == before:
                return False
            survey.holders[resource.id] = before | now
            if now > before:
                return True
        # Pushes can overtake each other, so only a survey may free an address.
        survey.is_in_doubt = True
        return True


def _pull(kind: str, **filters: object) -> list[Any]:
    context = neutron_context.get_admin_context_without_session()
    return list(resources_rpc.ResourcesPullRpcApi().bulk_pull(context, kind, filter_kwargs=filters))
