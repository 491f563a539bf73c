"""What the two drivers make of their databases' rows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from doorstep.agent.snapshot import Port
from doorstep.agent.sources.ovn.bindings import read_row
from doorstep.agent.sources.ovn.ports import Knowledge, join
from doorstep.agent.sources.ovs import read_snapshot
from doorstep.common.contracts import records
from doorstep.common.contracts.devices import BridgePort, MetadataPort
from doorstep.common.model.cache import PortCache
from doorstep.common.model.switch import OWNER_KEY, Interface, Switch
from doorstep.hypervisor.ovsdb.local import read_switch
from tests.unit.support import INSTANCES, planned

HERE, THERE = 1, 2
MAC, OTHER_MAC, META_MAC = "fa:16:3e:00:00:01", "fa:16:3e:00:00:02", "fa:16:3e:00:01:00"


def row(name, mac=MAC, address="10.0.0.5", device_id=INSTANCES[0], **columns):
    ids = {"project_id": "p", "network_name": "neutron-n", "cidrs": f"{address}/24", "device_id": device_id}
    usual = {"logical_port": name, "type": "", "datapath": 1, "chassis": HERE, "parent_port": None, "tag": None}
    external_ids = {f"neutron:{key}": value for key, value in ids.items()}
    return read_row(usual | {"mac": (f"{mac} {address}",), "external_ids": external_ids} | columns)


def tap(name, **fields):
    return Interface(f"tap-{name}", "br-int", 1, 0, 0, **{"iface_id": name, "vm_id": INSTANCES[0]} | fields)


LOCALPORT = row("meta", META_MAC, "10.0.0.2", "ovnmeta-n", type="localport")


def joined(*bindings, plugged=("a",), localports=(LOCALPORT,), cache=None, **arrived):
    known = Knowledge(HERE, {name: tap(name) for name in plugged}, bindings, localports, **arrived)
    return join(known, cache or PortCache())


def test_a_plugged_port_is_joined_with_its_networks_metadata_port():
    port = joined(row("a")).ports["a"]
    assert (port.instance_id, port.vouched, port.interface) == (INSTANCES[0], True, "tap-a")
    assert (port.ingress, port.addresses, port.next_hops) == (
        MetadataPort("meta", META_MAC),
        ("10.0.0.5",),
        ("10.0.0.2",),
    )


def test_a_port_is_skipped_with_the_reason():
    assert "no metadata port" in joined(row("a"), localports=()).ports["a"].reason
    assert "another chassis" in joined(row("a", chassis=THERE)).ports["a"].reason
    assert "no VM port" in joined().ports["a"].reason
    assert "is not the VM on its interface" in joined(row("a", device_id=INSTANCES[1])).ports["a"].reason


def test_a_port_that_is_arriving_or_has_no_chassis_for_a_moment_is_served():
    for binding in (row("a", chassis=THERE, additional_chassis=(HERE,)), row("a", chassis=None)):
        assert isinstance(joined(binding).ports["a"], Port)


def test_a_port_that_is_bound_but_not_plugged_has_its_network_attached():
    result = joined(row("a", chassis=None, requested_chassis=HERE), row("b", chassis=THERE, datapath=2), plugged=())
    assert (result.ports, result.awaited) == ({}, {MetadataPort("meta", META_MAC)})
    assert (result.names, result.datapaths) == ({"a"}, {1})


def test_a_new_parent_waits_for_its_subports_networks_and_a_served_one_does_not():
    rows = row("a"), row("sub", "fa:16:3e:00:00:02", parent_port="a", tag=7, datapath=2)
    assert joined(*rows, received={"a"}, searched={1}).ports["a"].waiting
    assert joined(*rows, received={"a"}, searched={1}, served={"a"}).ports["a"].trunk is None
    [subport] = joined(*rows, received={"a"}, searched={1, 2}).ports["a"].trunk.subports
    assert (subport.port_id, subport.vlan, subport.cidrs) == ("sub", 7, ("10.0.0.5/24",))


def test_only_the_port_whose_mac_another_vm_claims_is_skipped():
    borrower = replace(row("b", OTHER_MAC, "10.0.0.6"), claimed_macs=frozenset((OTHER_MAC, MAC)))
    taps = {"a": tap("a"), "b": tap("b", vm_id=None)}
    ports = join(Knowledge(HERE, taps, [row("a"), borrower], [LOCALPORT]), PortCache()).ports
    assert "shares a MAC with local port 'b'" in ports["a"].reason
    assert isinstance(ports["b"], Port)
    for sibling in (borrower, replace(borrower, parent="a", tag=7)):
        ports = joined(row("a"), sibling, plugged="a" if sibling.parent else "ab").ports
        assert [type(each) for each in ports.values()] == [Port, Port]


def test_the_hypervisor_says_which_of_several_macs_is_the_ports_own():
    binding = replace(row("a"), mac="", claimed_macs=frozenset((MAC, OTHER_MAC)))
    assert "several MACs" in joined(binding).ports["a"].reason
    known = Knowledge(HERE, {"a": tap("a", attached_mac=OTHER_MAC.upper())}, [binding], [LOCALPORT])
    assert join(known, PortCache()).ports["a"].mac == OTHER_MAC


def test_one_bad_address_costs_only_itself():
    port = joined(row("a", address="10.0.0.999 10.0.0.5")).ports["a"]
    assert port.addresses == ("10.0.0.5",)
    assert port.omissions == ("1 of its addresses cannot be used: '10.0.0.999' is not an IP address",)


@pytest.mark.parametrize("vm_id", [INSTANCES[0], None])
def test_a_trunk_whose_parent_cannot_ask_is_listed_only_on_the_hypervisors_word(vm_id):
    unknown = {"mac": "", "claimed_macs": frozenset()}
    parent, subport = replace(row("b"), **unknown), replace(row("sub", parent_port="b", tag=7), **unknown)
    taps = {"a": tap("a"), "b": tap("b", vm_id=vm_id, attached_mac=OTHER_MAC)}
    ports = join(Knowledge(HERE, taps, [row("a"), parent, subport], [LOCALPORT]), PortCache()).ports
    assert "'unknown'" in ports["b"].reason
    table = planned(*ports.values())[0].table
    [guest] = table.guests.values()
    listed = [
        (trunk.mac_address, each.segmentation_id, each.cidrs)
        for document in filter(None, [table.trunks.get(guest.vm)])
        for trunk in document.trunks
        for each in trunk.trunk_details.sub_ports
    ]
    assert listed == ([(OTHER_MAC, 7, ("10.0.0.5/24",))] if vm_id else [])


names = st.sampled_from("abc")
bindings = st.builds(
    row,
    names,
    st.sampled_from([MAC, "fa:16:3e:00:00:02"]),
    chassis=st.sampled_from([None, HERE, THERE]),
    parent_port=st.none() | names,
    tag=st.integers(1, 2),
)


@given(st.lists(st.tuples(st.lists(bindings, unique_by=lambda each: each.name), st.sets(names)), max_size=6))
def test_neither_the_cache_nor_the_order_of_rows_changes_which_ports_are_served(history):
    def served(result):
        return {name: each for name, each in result.ports.items() if isinstance(each, Port)}

    cache = PortCache()
    for rows, plugged in history:
        assert served(joined(*rows, plugged=plugged, cache=cache)) == served(joined(*rows[::-1], plugged=plugged))


def with_facts(name, port_id="a", **fields):
    facts = records.PortFacts(port_id, "p", "n", MAC, ("10.0.0.5/24",), INSTANCES[0])
    return replace(tap(name), iface_id="a", facts=records.encode_facts(facts), **fields)


def ovs_ports(*interfaces):
    return read_snapshot(Switch({}, {}, {each.name: each for each in interfaces}, {}), PortCache()).ports


def test_a_trunks_parent_is_vouched_for_by_the_tap_on_the_trunks_bridge():
    assert not ovs_ports(with_facts("patch", vm_id=None))["a"].vouched
    port = ovs_ports(with_facts("patch", vm_id=None), tap("a"))["a"]
    assert (port.vouched, port.ingress) == (True, BridgePort("br-int", 1))


def test_facts_on_two_interfaces_are_served_only_if_one_is_dead():
    assert "on both tap-x and tap-y" in ovs_ports(with_facts("y"), with_facts("x"))["a"].reason
    assert ovs_ports(with_facts("x", ofport=-1), with_facts("y"))["a"].interface == "tap-y"


def test_stale_or_broken_facts_are_skipped_and_fenced():
    for interface in (with_facts("x", "earlier"), replace(with_facts("x"), facts="{")):
        skipped = ovs_ports(interface)["a"]
        assert (skipped.bridge_port, skipped.waiting) == (BridgePort("br-int", 1), False)


def with_record(**changes):
    interface = with_facts("x")
    return replace(interface, facts=records.encode({**records.decode(interface.facts, ""), **changes}))


SUBPORT = {"port_id": "sub", "vlan": 7}


@pytest.mark.parametrize(
    "fault",
    [
        {"cidrs": ["10.0.0.5/24", "10.0.0.5/99"]},
        {"cidrs": [f"10.0.{number >> 8}.{number & 255}/16" for number in range(5, 60000)]},
        {"unused_gateways": ["fd00::1"]},
        {"channels": 7},
        {"trunk_id": "a b"},
        {"subports": [{"port_id": "bad", "vlan": 0}, None, SUBPORT]},
        {"subports": [{**SUBPORT, "mac": "ff:ff:ff:ff:ff:ff"}]},
    ],
    ids=["address", "many addresses", "gateway", "channels", "trunk", "subport", "subport's MAC"],
)
def test_a_lesser_fault_in_the_facts_is_said_and_the_rest_is_served(fault):
    port = ovs_ports(with_record(**{"subports": [SUBPORT]} | fault))["a"]
    assert (port.addresses[0], [each.vlan for each in port.trunk.subports]) == ("10.0.0.5", [7])
    assert len(port.omissions) == 1


def test_a_parent_that_is_down_keeps_its_trunk():
    skipped = ovs_ports(with_record(admin_state_up=False, subports=[SUBPORT]))["a"]
    assert (skipped.as_parent.instance_id, skipped.as_parent.trunk.subports[0].vlan) == (INSTANCES[0], 7)


def test_the_switch_is_read_with_doorsteps_own_interfaces_apart():
    def interface(name, **ids):
        return {"name": name, "ofport": 3, "external_ids": ids, "mtu": 0, "link_state": "down", "ifindex": None}

    switch = read_switch(
        {
            "Open_vSwitch": {1: {"external_ids": {}, "other_config": {}}},
            "Bridge": {2: {"name": "br", "ports": (3,), "datapath_type": "", "fail_mode": None}},
            "Port": {3: {"interfaces": (4, 5), "external_ids": {records.FACTS_KEY: "facts"}}},
            "Interface": {4: interface("tap", **{"vm-id": "vm"}), 5: interface("ours", **{OWNER_KEY: "1"})},
        },
        PortCache(),
    )
    theirs = Interface("tap", "br", 3, 4, 3, vm_id="vm", facts="facts", link_down=True)
    assert (switch.interfaces, list(switch.own_interfaces)) == ({"tap": theirs}, ["ours"])
    assert switch.bridges["br"].datapath_type == "system"
