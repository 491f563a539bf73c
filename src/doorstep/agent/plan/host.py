"""Plan the whole host: all that the agent is to make true."""

from collections import defaultdict
from collections.abc import Mapping, Set

from msgspec import Struct

from doorstep.agent.plan import listeners, wiring
from doorstep.agent.plan.flows import steering
from doorstep.agent.plan.flows.direct import gateway_flows, network_flows
from doorstep.agent.plan.flows.hops import hop_flows
from doorstep.agent.plan.flows.indirect import stage_flows
from doorstep.agent.plan.flows.refusals import refusal_flows, reset_flows
from doorstep.agent.plan.flows.syntax import SHARED, Flow, FlowGroups
from doorstep.agent.plan.haproxy.config import ProxyConfig, proxy_config
from doorstep.agent.plan.haproxy.syntax import Environment
from doorstep.agent.plan.ports import PlannedPorts, PortPlan, plan_ports
from doorstep.agent.plan.slots import SlotPool
from doorstep.agent.snapshot import Services, Skipped, Snapshot
from doorstep.common.contracts.devices import GATEWAY_PORT, Attachment, MetadataPort, SwitchPort
from doorstep.common.contracts.table import InboundSettings, ResponderSettings, Table
from doorstep.common.contracts.troubles import Trouble
from doorstep.common.model.cache import PortCache
from doorstep.common.model.channels import EVERYONE
from doorstep.common.model.switch import Switch


class Plan(Struct, frozen=True):
    ports: Mapping[str, PortPlan]
    skipped: Mapping[str, Skipped]
    services: Services
    slots: SlotPool
    # Each pair's outer end maps to its inner end.
    veths: Mapping[str, str]
    switch_ports: Mapping[str, SwitchPort]
    routes: Mapping[str, int]
    proxy: ProxyConfig
    slots_map: Mapping[str, str]
    grants_map: Mapping[str, str]
    table: Table
    # A local guest may use the channels with these listeners.
    used_channels: frozenset[str]
    clashes: tuple[Trouble, ...]
    flows: FlowGroups
    # These are the flows on guests' own bridges, by bridge.
    steering: Mapping[str, FlowGroups]


def plan_host(
    snapshot: Snapshot, switch: Switch, services: Services, environment: Environment, slots: SlotPool, cache: PortCache
) -> Plan:
    planned = plan_ports(snapshot, switch, services, slots, cache)
    ports = planned.ports.values()
    attachments = {each.attachment for each in ports}
    attachments.update(wiring.attachment_for(each, switch.integration_bridge) for each in snapshot.awaited)
    grants, used_channels = planned.access.grants, planned.access.used
    channels = cache.get(SHARED, listeners.channel_entries, services.listeners, used_channels)
    grants_map = cache.get(SHARED, listeners.grants_map, planned.access, services.settings.aliases)
    proxy, responder_settings = cache.get(SHARED, _plan_services, services, environment)
    flows = {port_id: each.flows for port_id, each in planned.ports.items()}
    if (gateway := switch.own_interfaces.get(GATEWAY_PORT)) and gateway.is_open and gateway.ofport:
        flows[SHARED] = cache.get(SHARED, _shared_flows, gateway.ofport)
        flows |= _network_flows(planned, switch, gateway.ofport, cache)
        flows[" refusals"] = _refusals(planned, snapshot.down, gateway.ofport)
    cache.end_pass()
    return Plan(
        ports=planned.ports,
        skipped=planned.skipped,
        services=services,
        slots=planned.slots,
        veths={each.outer: each.inner for each in attachments if not each.is_patch},
        switch_ports=wiring.switch_ports_for(attachments),
        routes={prefix: mtu for each in ports if each.routes for prefix, mtu in each.routes.items()},
        proxy=proxy,
        slots_map={prefix: value for each in ports for prefix, value in each.map_entries.items()},
        grants_map=grants_map,
        table=Table(responder_settings, {each.key: each.entry for each in ports}, planned.trunks, channels, grants),
        used_channels=used_channels,
        clashes=planned.access.clashes,
        flows=flows,
        steering=_steering(planned, attachments, switch),
    )


def _shared_flows(gateway: int) -> tuple[Flow, ...]:
    return gateway_flows(gateway) + stage_flows(gateway) + (*hop_flows(gateway), *reset_flows(gateway))


def _refusals(planned: PlannedPorts, down: Set[str], gateway: int) -> tuple[Flow, ...]:
    slots: dict[str, list[int | None]] = defaultdict(list, {EVERYONE: [None]})
    for each in planned.ports.values() if down else ():
        slots[each.port.audience].append(each.slots[0].number)
    closed = listeners.closed_ports(planned.access, down)
    return tuple(
        flow for audience, port in closed for slot in slots[audience] for flow in refusal_flows(gateway, port, slot)
    )


def _network_flows(planned: PlannedPorts, switch: Switch, gateway: int, cache: PortCache) -> FlowGroups:
    next_hops: dict[tuple[str, str], set[str]] = defaultdict(set)
    for each in planned.ports.values():
        if isinstance(each.port.ingress, MetadataPort):
            next_hops[each.attachment.inner, each.port.ingress.mac].update(each.port.next_hops)
    return {
        f" {name}": cache.get(name, network_flows, mac, hops, inner.ofport, gateway)
        for (name, mac), hops in next_hops.items()
        if (inner := switch.own_interfaces.get(name)) and inner.is_open and inner.ofport
    }


def _steering(planned: PlannedPorts, attachments: Set[Attachment], switch: Switch) -> dict[str, FlowGroups]:
    bridges: dict[str, dict[str, tuple[Flow, ...]]] = defaultdict(dict)
    for port_id, port in planned.ports.items():
        if port.steering:
            bridges[port.attachment.bridge][port_id] = port.steering
    for port_id, skipped in planned.skipped.items():
        if skipped.bridge_port:
            bridges[skipped.bridge_port.bridge][port_id] = steering.fence(skipped.bridge_port)
    for each in attachments:
        if each.is_patch and (patch := switch.own_interfaces.get(each.outer)) and patch.is_open and patch.ofport:
            bridges[each.bridge][SHARED] = steering.patch_fence(patch.ofport)
    return dict(bridges)


def _inbound(services: Services) -> InboundSettings | None:
    if not ((settings := services.settings.inbound) and (own := services.inbound_credentials)):
        return None
    return InboundSettings(settings.listen, (own.client or b"").decode(), (own.ca or b"").decode())


def _plan_services(services: Services, environment: Environment) -> tuple[ProxyConfig, ResponderSettings]:
    settings = services.settings
    responder_settings = ResponderSettings(
        namespace=environment.namespace,
        ipv6=environment.ipv6,
        uid=environment.uid,
        gid=environment.gid,
        metadata_dir=str(settings.metadata_dir or ""),
        access_log=str(settings.access_log or ""),
        trunk_links=settings.trunk_links,
        long_polls=settings.limits.long_polls,
        udp_flows=settings.limits.udp_flows,
        access_log_lines=settings.limits.access_log_lines,
        passwords=environment.passwords,
        nova_concurrency=settings.nova.concurrency,
        nova_seconds=settings.timeouts.server,
        aliases=settings.aliases,
        audit=settings.audit,
        inbound=_inbound(services),
        has_resolver=any(each.channel.protocol == "dns" for each in services.listeners),
        tokens_per_minute=settings.issuer.tokens_per_minute if settings.issuer else None,
    )
    return proxy_config(services, environment), responder_settings
