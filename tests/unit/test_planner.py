"""Whatever happened before, the host ends as a fresh start would leave it."""

import uuid
from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from doorstep.agent.host.flow_table import flow_changes
from doorstep.agent.host.proxy import map_changes
from doorstep.agent.host.responder import table_changes
from doorstep.agent.plan import slots
from doorstep.agent.plan.channels import Credentials, Listener
from doorstep.agent.plan.haproxy.syntax import Environment
from doorstep.agent.plan.host import Offer, Planner
from doorstep.common.config.loader import ConfigSource
from doorstep.common.contracts.records import SubportFacts
from doorstep.common.contracts.table import proxy_identity
from doorstep.common.model.addresses import SLOT_COUNT
from doorstep.common.model.channels import parse_channel
from doorstep.common.model.ports import BridgePort, MetadataPort, Port, Skipped, Snapshot, Trunk
from doorstep.common.model.switch import Interface, Switch
from doorstep.responder.table import Table

ENVIRONMENT = Environment("namespace", True, 1, 1, 1024)
SETTINGS = ConfigSource(["/dev/null"]).load()
INSTANCES = [str(uuid.UUID(int=number)) for number in range(3)]
few = st.integers(0, 2)


TAPS = {f"tap{n}": Interface(f"tap{n}", "br-int", n + 1, {"iface-id": f"port{n}"}, n, {}, uuid=n) for n in range(5)}


def switch_with(names):
    """As Open vSwitch would number Doorstep's ports, the same way each time."""
    own = {name: Interface(name, "", 1 + sum(name.encode()), {}, sum(name.encode()), {}) for name in names}
    return Switch({}, {}, TAPS, own)


class Host(RuleBasedStateMachine):
    """Ports reuse a few MACs, addresses and port numbers. The host only ever gets the drivers' differences."""

    def __init__(self):
        super().__init__()
        self.ports, self.listeners, self.secret = {}, {}, "first"
        self.inherit = True
        self.planner, self.plan, self.switch = Planner(), None, switch_with([])
        self.held, self.draining, self.owners = {}, set(), {}
        self.flows, self.map, self.table = {}, {}, Table()

    @rule(number=st.integers(0, 4), place=few, network=few, instance=few, ovn=st.booleans(), vlans=st.sets(few))
    def port_arrives_or_changes(self, number, place, network, instance, ovn, vlans):
        mac = f"fa:16:3e:00:00:0{place}"
        way_in = MetadataPort(f"meta{network}", "fa:16:3e:00:01:00") if ovn else BridgePort("br-int", place + 1)
        trunk = Trunk(None, tuple(SubportFacts(f"sub{vlan}", vlan + 1) for vlan in sorted(vlans))) if vlans else None
        addresses = (f"10.0.0.{place}", f"fd00::{place}")[: 1 + instance % 2]
        whose = INSTANCES[instance], True, f"tap{number}"
        port = Port(f"port{number}", "p", f"net{network}", mac, addresses, way_in, *whose, trunk=trunk)
        # A source never offers two ports in one place.
        self.ports = {
            k: v for k, v in self.ports.items() if isinstance(v, Skipped) or (v.mac, v.way_in) != (mac, way_in)
        }
        self.ports[port.port_id] = port

    @rule(number=few, parent=st.integers(0, 4), project=st.sampled_from("pq"))
    def subport_arrives_or_changes(self, number, parent, project):
        way_in, name = MetadataPort("meta0", "fa:16:3e:00:01:00"), f"sub{number}"
        mac = f"fa:16:3e:00:02:0{number}"
        self.ports[name] = Port(name, project, "net0", mac, ("10.0.0.9",), way_in, None, parent_port_id=f"port{parent}")

    @rule(inherit=st.booleans())
    def subport_identity_changes(self, inherit):
        self.inherit = inherit

    @rule(number=st.integers(0, 4), skipped=st.booleans())
    def port_leaves_or_goes_bad(self, number, skipped):
        self.ports.pop(f"port{number}", None)
        if skipped:
            self.ports[f"port{number}"] = Skipped(f"port{number}", "bad")

    @rule(
        port=st.integers(1, 2),
        protocol=st.sampled_from(["tcp", "udp"]),
        networks=st.sets(st.sampled_from(["net0", "net1", "*"])),
    )
    def channel_changes(self, port, protocol, networks):
        keys = {"protocol": protocol, "port": port, "backends": ["192.0.2.1:1"], "networks": list(networks)}
        self.listeners[port] = Listener(parse_channel(f"c{port}", keys), False, Credentials(), ())

    @rule(secret=st.sampled_from(["first", "second"]))
    def secret_rotates(self, secret):
        self.secret = secret

    @rule()
    def connections_drain(self):
        self.draining.clear()
        self.owners = {slot: owner for slot, owner in self.owners.items() if slot in self.held.values()}

    @rule()
    def agent_restarts(self):
        self.planner = Planner()
        if self.plan:
            self.held = slots.from_cookies(cookie for cookie, _ in self.flows.values())
            assert self.held == self.plan.slots

    @rule()
    def reconcile(self):
        # Twice: the switch numbers a new attachment in between.
        for _ in range(2):
            plan = self.make_plan(self.planner, self.held, self.draining)
            self.draining |= set(self.held.values()) - set(plan.slots.values())
            self.apply(self.plan, plan)
            self.plan, self.held, self.switch = plan, plan.slots, switch_with(plan.plugs)
        fresh = self.make_plan(Planner(), self.held, ())
        assert fresh == self.plan
        assert fresh.tripwires.keys() == {guest.port.interface for guest in fresh.guests.values()} - {None}
        wanted_flows = [flow for group in fresh.flows.values() for flow in group]
        assert len({flow.match for flow in wanted_flows}) == len(wanted_flows)
        assert self.flows == {flow.match: (flow.cookie, flow.actions) for flow in wanted_flows}
        assert self.map == {key: value for group in fresh.guests_map.values() for key, value in group.items()}
        assert self.table.sections == fresh.responder_table
        assert self.table.slots.keys() == {each.slot for guest in fresh.guests.values() for each in guest.leases}

    @invariant()
    def a_slot_keeps_its_owner_until_it_has_drained(self):
        for guest in self.plan.guests.values() if self.plan else ():
            for lease in guest.leases:
                owner = guest.port.port_id, guest.port.instance_id, lease.address
                assert self.owners.setdefault(lease.slot, owner) == owner

    def make_plan(self, planner, held, reserved):
        options = replace(SETTINGS, nova=replace(SETTINGS.nova, secret=self.secret), subports_inherit=self.inherit)
        offer = Offer(options, (), Credentials(), tuple(self.listeners.values()))
        return planner.plan(Snapshot(dict(self.ports)), self.switch, offer, ENVIRONMENT, held, reserved)

    def apply(self, before, after):
        gone, come = flow_changes(before.flows if before else {}, after.flows)
        for flow in gone:
            del self.flows[flow.match]
        self.flows |= {flow.match: (flow.cookie, flow.actions) for flow in come}
        old, new = map_changes(before.guests_map if before else {}, after.guests_map)
        self.map = {key: value for key, value in self.map.items() if key not in old} | new
        self.table.apply(table_changes(before.responder_table if before else {}, after.responder_table))


TestHost = Host.TestCase
TestHost.settings = settings(max_examples=100, stateful_step_count=40)


def test_a_reserved_slot_is_passed_over_and_a_full_pool_refuses():
    assert slots.assign([4], {}, ()) == {4: 5}
    assert slots.assign([4, 4 + SLOT_COUNT], {}, {5}) == {4: 6, 4 + SLOT_COUNT: 7}
    assert slots.assign([4, 9], {4: 77}, range(SLOT_COUNT + 1)) == {4: 77}


def test_two_ports_with_one_hash_get_no_slot_until_one_leaves(monkeypatch):
    monkeypatch.setattr(slots, "claims_of", lambda port: (("10.0.0.5", 7),))
    host = Host()
    for number in (0, 1):
        host.port_arrives_or_changes(number, number, 0, number, ovn=True, vlans=set())
        host.reconcile()
    assert (host.plan.guests, host.plan.skipped.keys()) == ({}, {"port0", "port1"})
    host.port_leaves_or_goes_bad(0, skipped=False)
    host.reconcile()
    assert host.plan.guests.keys() == {"port1"}


def test_an_identity_too_long_for_a_proxy_header_is_left_empty_and_never_cut():
    assert proxy_identity(INSTANCES[0], "p" * 64, INSTANCES[1]) == f"{INSTANCES[0]},,{INSTANCES[1]}"
