"""The whole host's plan: what every driver is to make true."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass

from doorstep.agent.plan import channels, flows, steering, wiring
from doorstep.agent.plan.channels import Audience, Credentials, Listener
from doorstep.agent.plan.flows import Flow
from doorstep.agent.plan.guests import Context, Guest, GuestsPlan, GuestsPlanner
from doorstep.agent.plan.haproxy.config import ProxyConfig, proxy_config
from doorstep.agent.plan.haproxy.syntax import Environment
from doorstep.agent.plan.tripwires import Tripwire, TripwirePlanner
from doorstep.agent.plan.wiring import GATEWAY_PORT, Attachment, Plug
from doorstep.common.changes import Distinct, Follower, Gathered, Memo, patched
from doorstep.common.config.settings import Settings
from doorstep.common.contracts import table
from doorstep.common.model.channels import Endpoint
from doorstep.common.model.ports import Skipped, Snapshot
from doorstep.common.model.switch import Interface, Switch

FlowGroups = Mapping[str, tuple[Flow, ...]]
# The group of the flows that belong to no port. No port can have this name.
SHARED = " shared"


@dataclass(frozen=True, slots=True)
class Offer:
    """What this host has to offer its guests."""

    settings: Settings
    nova_servers: tuple[tuple[Endpoint, Endpoint], ...]
    nova_credentials: Credentials
    listeners: tuple[Listener, ...]
    channels_digest: str | None = None


@dataclass(frozen=True, slots=True)
class Plan:
    guests: Mapping[str, Guest]
    skipped: Mapping[str, Skipped]
    listeners: tuple[Listener, ...]
    channels_digest: str | None
    # Claim to slot.
    slots: Mapping[int, int]
    # Outer end to inner end.
    veths: Mapping[str, str]
    plugs: Mapping[str, Plug]
    routes: Mapping[str, int]
    proxy: ProxyConfig
    guests_map: Mapping[str, Mapping[str, str]]
    grants: Mapping[str, str]
    responder_table: Mapping[str, Mapping[str, object]]
    flows: FlowGroups
    # The guests that have no flows yet.
    flowless: Mapping[str, Guest]
    # By bridge.
    steering: Mapping[str, FlowGroups]
    # These two are by the name of the guest's interface.
    plugged: Mapping[str, Guest]
    tripwires: Mapping[str, Tripwire]


class Planner:
    """A pure function of its arguments. It is an object only to reuse the work for what is unchanged."""

    def __init__(self) -> None:
        self._guests, self._flows, self._tripwires = GuestsPlanner(), _FlowGroups(), TripwirePlanner()
        self._ofports = Gathered[Interface, int](lambda each: {each.name: each.ofport or 0} if each.is_open else {})
        self._routes = Gathered[Guest, int](lambda guest: guest.routes)
        self._map_entries = Gathered[Guest, Mapping[str, str]](lambda guest: {guest.port.port_id: guest.map_entries})
        self._table_entries = Gathered[Guest, table.Json](lambda guest: {guest.key: guest.table_entry})
        self._flowless = Gathered[Guest, Guest](lambda guest: {} if guest.flows else {guest.port.port_id: guest})
        self._plugged = Gathered[Guest, Guest](lambda guest: {name: guest} if (name := guest.port.interface) else {})
        self._audiences = Distinct(_audience)
        self._wiring = Memo(_wiring)
        self._services = Memo(_services)
        self._grants = Memo(channels.grants_for)

    def plan(
        self,
        snapshot: Snapshot,
        switch: Switch,
        offer: Offer,
        environment: Environment,
        held_slots: Mapping[int, int],
        reserved_slots: Container[int],
    ) -> Plan:
        settings = offer.settings
        ofports = self._ofports.follow(switch.own_interfaces)
        context = Context(
            secret=settings.nova.secret,
            subports_inherit=settings.subports_inherit,
            integration_bridge=switch.integration_bridge,
            ofports=ofports,
            held_slots=held_slots,
            reserved_slots=reserved_slots,
        )
        planned = self._guests.plan(snapshot, context)
        guests = planned.guests
        veths, plugs, patches = self._wiring(None, planned.attachments)
        proxy, responder_settings, channel_entries = self._services(None, offer, environment)
        grants = self._grants(None, offer.listeners, self._audiences.follow(guests))
        self._flows.follow(planned, patches, ofports)
        plugged = self._plugged.follow(guests)
        return Plan(
            guests=guests,
            skipped=planned.skipped,
            listeners=offer.listeners,
            channels_digest=offer.channels_digest,
            slots=planned.slots,
            veths=veths,
            plugs=plugs,
            routes=self._routes.follow(guests),
            proxy=proxy,
            guests_map=self._map_entries.follow(guests),
            grants=grants,
            responder_table={
                table.SETTINGS: responder_settings,
                table.GUESTS: self._table_entries.follow(guests),
                table.TRUNKS: planned.trunks,
                table.CHANNELS: channel_entries,
                table.GRANTS: grants,
            },
            flows=self._flows.own,
            flowless=self._flowless.follow(guests),
            steering=self._flows.steering,
            plugged=plugged,
            tripwires=self._tripwires.plan(plugged, switch),
        )


class _FlowGroups:
    """Each bridge's flows, by owner."""

    def __init__(self) -> None:
        self.own: FlowGroups = {}
        self.steering: Mapping[str, FlowGroups] = {}
        self._guests, self._skipped = Follower[Guest](), Follower[Skipped]()

    def follow(self, planned: GuestsPlan, patches: list[Attachment], ofports: Mapping[str, int]) -> None:
        gone, come = self._guests.changes(planned.guests)
        own = {port_id: guest.flows for port_id, guest in come.items()}
        if GATEWAY_PORT in ofports:
            own[SHARED] = flows.gateway_flows(ofports[GATEWAY_PORT])
        self.own = patched(self.own, [*gone, SHARED], own)

        once_skipped, now_skipped = self._skipped.changes(planned.skipped)
        fresh: dict[str, dict[str, tuple[Flow, ...]]] = defaultdict(dict)
        for port_id, guest in come.items():
            if guest.attachment.is_patch:
                fresh[guest.attachment.bridge][port_id] = guest.steering
        for port_id, skipped in now_skipped.items():
            if skipped.bridge_port:
                fresh[skipped.bridge_port.bridge][port_id] = steering.fence(skipped.bridge_port)
        for each in patches:
            if each.outer in ofports:
                fresh[each.bridge][SHARED] = steering.patch_fence(ofports[each.outer])
        stale = [*gone, *once_skipped, SHARED]
        groups = {name: patched(self.steering.get(name, {}), stale, fresh[name]) for name in {*self.steering, *fresh}}
        self.steering = {name: each for name, each in groups.items() if each}


def _audience(guest: Guest) -> list[Audience]:
    return [(guest.port.network_id, guest.port.project_id, guest.port.api_channels)]


def _wiring(attachments: frozenset[Attachment]) -> tuple[Mapping[str, str], Mapping[str, Plug], list[Attachment]]:
    veths = {each.outer: each.inner for each in attachments if not each.is_patch}
    return veths, wiring.plugs_for(attachments), [each for each in attachments if each.is_patch]


def _services(offer: Offer, environment: Environment) -> tuple[ProxyConfig, table.Json, table.Json]:
    settings = offer.settings
    responder_settings = {
        "namespace": environment.namespace,
        "ipv6": environment.ipv6,
        "uid": environment.uid,
        "gid": environment.gid,
        "metadata_dir": str(settings.metadata_dir or ""),
        "access_log": str(settings.access_log or ""),
        "trunk_links": settings.trunk_links,
        "long_polls": settings.limits.long_polls,
        "udp_flows": settings.limits.udp_flows,
    }
    proxy = proxy_config(settings, environment, offer.nova_servers, offer.nova_credentials, offer.listeners)
    return proxy, responder_settings, channels.table_entries(offer.listeners)
