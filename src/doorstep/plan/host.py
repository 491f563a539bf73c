"""The whole host's plan: what every driver is to make true."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from doorstep.changes import Memo, changed_keys, patched
from doorstep.config.settings import Settings
from doorstep.model import table
from doorstep.model.channels import Endpoint
from doorstep.model.ports import Skipped, Snapshot
from doorstep.model.switch import Switch
from doorstep.plan import channels, flows, steering, wiring
from doorstep.plan.channels import Credentials, Listener
from doorstep.plan.flows import Flow
from doorstep.plan.guests import Context, Guest, GuestsPlan, GuestsPlanner
from doorstep.plan.haproxy.config import ProxyConfig, proxy_config
from doorstep.plan.haproxy.syntax import Environment
from doorstep.plan.wiring import GATEWAY_PORT, Attachment, Plug

Value = TypeVar("Value")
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
    # By bridge.
    steering: Mapping[str, FlowGroups]


class _Gathered(Generic[Value]):
    """One mapping of all guests' entries, whose keys no two guests share."""

    def __init__(self, entries_of: Callable[[Guest], Mapping[str, Value]]) -> None:
        self._entries_of = entries_of
        self._entries: Mapping[str, Value] = {}

    def follow(self, gone: Iterable[Guest], come: Iterable[Guest]) -> Mapping[str, Value]:
        stale = [key for guest in gone for key in self._entries_of(guest)]
        fresh = {key: value for guest in come for key, value in self._entries_of(guest).items()}
        self._entries = patched(self._entries, stale, fresh)
        return self._entries


class Planner:
    """A pure function of its arguments. It is an object only to reuse the work for what is unchanged."""

    def __init__(self) -> None:
        self._guests = GuestsPlanner()
        self._last_guests: Mapping[str, Guest] = {}
        self._routes = _Gathered(lambda guest: guest.routes)
        self._map_entries = _Gathered(lambda guest: {guest.port.port_id: guest.map_entries})
        self._table_entries = _Gathered(lambda guest: {guest.key: guest.table_entry})
        self._flows = _Gathered(lambda guest: {guest.port.port_id: guest.flows})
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
        ofports = {name: each.ofport for name, each in switch.own_interfaces.items() if each.is_open and each.ofport}
        context = Context(
            secret=settings.nova.secret,
            subports_inherit=settings.subports_inherit,
            integration_bridge=switch.integration_bridge,
            ofports=ofports,
            held_slots=held_slots,
            reserved_slots=reserved_slots,
        )
        planned = self._guests.plan(snapshot, context)
        before, after = self._last_guests, planned.guests
        self._last_guests, changed = after, changed_keys(before, after)
        gone, come = ([guests[key] for key in changed if key in guests] for guests in (before, after))
        veths, plugs = self._wiring(None, planned.attachments)
        proxy, responder_settings, channel_entries = self._services(None, offer, environment)
        ports = [guest.port for guest in after.values()] if offer.listeners else []
        audiences = frozenset([(port.network_id, port.project_id, port.api_channels) for port in ports])
        grants = self._grants(None, offer.listeners, audiences)
        own_flows = {**self._flows.follow(gone, come)}
        if GATEWAY_PORT in ofports:
            own_flows[SHARED] = flows.gateway_flows(ofports[GATEWAY_PORT])
        return Plan(
            guests=planned.guests,
            skipped=planned.skipped,
            listeners=offer.listeners,
            channels_digest=offer.channels_digest,
            slots=planned.slots,
            veths=veths,
            plugs=plugs,
            routes=self._routes.follow(gone, come),
            proxy=proxy,
            guests_map=self._map_entries.follow(gone, come),
            grants=grants,
            responder_table={
                table.SETTINGS: responder_settings,
                table.GUESTS: self._table_entries.follow(gone, come),
                table.TRUNKS: planned.trunks,
                table.CHANNELS: channel_entries,
                table.GRANTS: grants,
            },
            flows=own_flows,
            steering=_steering(planned, ofports),
        )


def _wiring(attachments: Mapping[str, Attachment]) -> tuple[Mapping[str, str], Mapping[str, Plug]]:
    veths = {each.outer: each.inner for each in attachments.values() if not each.is_patch}
    return veths, wiring.plugs_for(attachments.values())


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


def _steering(planned: GuestsPlan, ofports: Mapping[str, int]) -> dict[str, FlowGroups]:
    by_bridge: dict[str, dict[str, tuple[Flow, ...]]] = defaultdict(dict)
    patches = [each for each in planned.attachments.values() if each.is_patch]
    for port_id, guest in planned.guests.items() if patches else ():
        if guest.attachment.is_patch:
            by_bridge[guest.attachment.bridge][port_id] = guest.steering
    for port_id, skipped in planned.skipped.items():
        if skipped.bridge_port:
            by_bridge[skipped.bridge_port.bridge][port_id] = steering.fence(skipped.bridge_port)
    for each in patches:
        if each.outer in ofports:
            by_bridge[each.bridge][SHARED] = steering.patch_fence(ofports[each.outer])
    return dict(by_bridge)
