"""Whatever happened before, the host ends as a fresh start would leave it."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from doorstep.agent.host.flow_table import flow_changes
from doorstep.agent.plan import ports as port_planner
from doorstep.agent.plan.host import plan_host
from doorstep.agent.plan.plugs import plugs_of
from doorstep.agent.plan.slots import SlotPool
from doorstep.agent.snapshot import Skipped, Snapshot, Trunk
from doorstep.common.contracts.devices import BridgePort, MetadataPort
from doorstep.common.contracts.records import SubportFacts
from doorstep.common.contracts.table import Table, Update
from doorstep.common.model.addresses import SLOT_COUNT
from doorstep.common.model.cache import PortCache
from doorstep.common.model.difference import difference
from doorstep.responder.table import LiveTable
from tests.unit.support import ENVIRONMENT, INSTANCES, a_listener, a_port, planned, services, switch_with

few = st.integers(0, 2)


class Host(RuleBasedStateMachine):
    """Ports reuse a few MACs, addresses and port numbers. The host only ever gets differences."""

    def __init__(self):
        super().__init__()
        self.ports, self.listeners, self.secret = {}, {}, "first"
        self.inherit = True
        self.cache, self.plan, self.switch = PortCache(), None, switch_with([])
        self.pool, self.owners = SlotPool({}), {}
        self.flows, self.map, self.table = {}, {}, None

    @rule(number=st.integers(0, 4), place=few, network=few, instance=few, ovn=st.booleans(), vlans=st.sets(few))
    def port_arrives_or_changes(self, number, place, network, instance, ovn, vlans):
        mac = f"fa:16:3e:00:00:0{place}"
        ingress = MetadataPort(f"meta{network}", "fa:16:3e:00:01:00") if ovn else BridgePort("br-int", place + 1)
        trunk = Trunk(None, tuple(SubportFacts(f"sub{vlan}", vlan + 1) for vlan in sorted(vlans))) if vlans else None
        addresses = (f"10.0.0.{place}", f"fd00::{place}")[: 1 + instance % 2]
        where = {"network_id": f"net{network}", "mac": mac, "addresses": addresses, "ingress": ingress}
        # A source never offers two ports in one place.
        self.ports = {
            k: v for k, v in self.ports.items() if isinstance(v, Skipped) or (v.mac, v.ingress) != (mac, ingress)
        }
        self.ports[f"port{number}"] = a_port(number, instance_id=INSTANCES[instance], trunk=trunk, **where)

    @rule(number=few, parent=st.integers(0, 4), project=st.sampled_from("pq"))
    def subport_arrives_or_changes(self, number, parent, project):
        whose = {"instance_id": None, "vouched": False, "project_id": project, "parent_port_id": f"port{parent}"}
        self.ports[f"sub{number}"] = a_port(32 + number, port_id=f"sub{number}", interface=None, **whose)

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
        self.listeners[port] = a_listener(f"c{port}", protocol=protocol, port=port, networks=list(networks))

    @rule(secret=st.sampled_from(["first", "second"]))
    def secret_rotates(self, secret):
        self.secret = secret

    @rule()
    def connections_drain(self):
        self.pool = self.pool.drained(set())
        self.owners = {slot: owner for slot, owner in self.owners.items() if slot in self.pool.assigned.values()}

    @rule()
    def agent_restarts(self):
        recovered = SlotPool.recovered((cookie for cookie, _ in self.flows.values()), self.pool.draining)
        assert recovered == self.pool
        self.cache, self.pool = PortCache(), recovered

    @rule()
    def reconcile(self):
        # It takes two passes, since the switch numbers a new attachment in between.
        for _ in range(2):
            plan = self.make_plan(self.cache)
            self.apply(self.plan, plan)
            self.plan, self.pool, self.switch = plan, plan.slots, switch_with(plan.switch_ports)
        fresh, table = self.make_plan(PortCache()), self.table
        assert fresh == self.plan
        plugs = plugs_of(fresh.ports.values(), self.switch)
        assert plugs.keys() == {each.port.interface for each in fresh.ports.values()} - {None}
        wanted_flows = [flow for group in fresh.flows.values() for flow in group]
        assert len({flow.match for flow in wanted_flows}) == len(wanted_flows)
        assert self.flows == {flow.match: (flow.cookie, flow.actions) for flow in wanted_flows}
        assert self.map == fresh.slots_map
        assert Table(table.settings, table.guests, table.trunks, table.channels, table.grants) == fresh.table
        assert table.slots.keys() == {slot.number for each in fresh.ports.values() for slot in each.slots}

    @invariant()
    def a_slot_keeps_its_owner_until_it_has_drained(self):
        for each in self.plan.ports.values() if self.plan else ():
            for slot in each.slots:
                owner = each.port.port_id, each.port.instance_id, slot.address
                assert self.owners.setdefault(slot.number, owner) == owner

    def make_plan(self, cache):
        offered = services(*self.listeners.values(), secret=self.secret, subports_inherit=self.inherit)
        return plan_host(Snapshot(dict(self.ports)), self.switch, offered, ENVIRONMENT, self.pool, cache)

    def apply(self, before, after):
        gone, come = flow_changes(before.flows if before else {}, after.flows)
        for flow in gone:
            del self.flows[flow.match]
        self.flows |= {flow.match: (flow.cookie, flow.actions) for flow in come}
        old, new = difference(before.slots_map if before else {}, after.slots_map)
        self.map = {key: value for key, value in self.map.items() if key not in old} | new
        update = Update.decode(Update.between(before.table if before else None, after.table).encode())
        self.table = self.table or LiveTable(update)
        self.table.apply(update)


TestHost = Host.TestCase
TestHost.settings = settings(max_examples=100, stateful_step_count=40)


def test_two_ports_with_one_hash_get_no_slot_until_one_leaves(monkeypatch):
    monkeypatch.setattr(port_planner, "owners_of", lambda port: {"10.0.0.5": 7})
    host = Host()
    for number in (0, 1):
        host.port_arrives_or_changes(number, number, 0, number, ovn=True, vlans=set())
        host.reconcile()
    assert (host.plan.ports, host.plan.skipped.keys()) == ({}, {"port0", "port1"})
    host.port_leaves_or_goes_bad(0, skipped=False)
    host.reconcile()
    assert host.plan.ports.keys() == {"port1"}


def test_a_full_pool_costs_a_port_only_its_later_addresses():
    port = a_port(addresses=("10.0.0.5", "10.0.0.6"))
    kept = dict(zip(list(port_planner.owners_of(port).values())[:2], (1, 2), strict=True))
    pool, snapshot = SlotPool(kept, frozenset(range(3, SLOT_COUNT + 1))), Snapshot({port.port_id: port})
    served = plan_host(snapshot, switch_with([]), services(), ENVIRONMENT, pool, PortCache()).ports[port.port_id].port
    assert (served.addresses, served.omissions) == (("10.0.0.5",), ("no slot is free for 1 of its addresses",))


def test_a_channel_is_granted_by_network_by_project_to_all_or_by_the_api():
    listeners = [
        a_listener("network", port=1, networks=["net1", "remote"]),
        a_listener("project", port=2, projects=["q"]),
        a_listener("all", port=3, networks=["*"]),
        a_listener("api", from_api=True, port=4),
        a_listener("closed", port=5),
    ]
    ports = a_port(0, api_channels=("api", "closed")), a_port(1, network_id="net1"), a_port(2, project_id="q")
    assert planned(*ports, offered=services(*listeners))[0].table.grants.keys() == {
        "tcp_1_file_network/net1/p",
        "tcp_2_file_project/net0/q",
        "tcp_3_file_all/*",
        "tcp_4_api_api/net0/p",
    }


def test_the_cache_works_out_only_what_changed_and_forgets_what_left():
    cache, calls = PortCache(), []

    def double(value):
        calls.append(value)
        return 2 * value

    for values in ({"a": 1, "b": 2}, {"a": 1, "b": 3}, {"b": 3}, {"a": 1}):
        assert [cache.get(port, double, value) for port, value in values.items()] == [2 * v for v in values.values()]
        cache.end_pass()
    assert calls == [1, 2, 3, 1]
