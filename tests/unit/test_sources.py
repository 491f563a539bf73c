"""What the two drivers make of their databases' rows."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from doorstep.agent.cache import PortCache
from doorstep.agent.snapshot import Port
from doorstep.agent.sources.ovn.bindings import read_row
from doorstep.agent.sources.ovn.ports import Knowledge, join
from doorstep.agent.sources.ovs import read_snapshot
from doorstep.common.contracts import records
from doorstep.common.contracts.devices import BridgePort, MetadataPort
from doorstep.common.model.switch import OWNER_KEY, Interface, Switch
from doorstep.common.ovsdb.local import read_switch
from tests.unit.support import INSTANCES

HERE, THERE = 1, 2
MAC, META_MAC = "fa:16:3e:00:00:01", "fa:16:3e:00:01:00"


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


def test_the_switch_is_read_with_doorsteps_own_interfaces_apart():
    def interface(name, **ids):
        return {"name": name, "ofport": 3, "external_ids": ids, "mtu": 0, "link_state": "down"}

    switch = read_switch(
        {
            "Open_vSwitch": {1: {"external_ids": {}}},
            "Bridge": {2: {"name": "br", "ports": (3,), "datapath_type": "", "fail_mode": None}},
            "Port": {3: {"interfaces": (4, 5), "external_ids": {records.FACTS_KEY: "facts"}}},
            "Interface": {4: interface("tap", **{"vm-id": "vm"}), 5: interface("ours", **{OWNER_KEY: "1"})},
        }
    )
    theirs = Interface("tap", "br", 3, 4, 3, vm_id="vm", vm_key="vm-id", facts="facts", link_down=True)
    assert (switch.interfaces, list(switch.own_interfaces)) == ({"tap": theirs}, ["ours"])
    assert switch.bridges["br"].datapath_type == "system"
