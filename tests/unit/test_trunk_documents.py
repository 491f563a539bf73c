import copy
import ipaddress
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from doorstep.common.contracts.table import TrunkEntry
from doorstep.responder.trunk_documents import add_trunk_details, add_vlan_links, wants_links

PARENT_MAC = "fa:16:3e:00:00:01"
NIC = {"id": "tap1", "vif_id": "parent", "type": "ovs", "mtu": 1442, "ethernet_mac_address": PARENT_MAC}
DHCP = {"id": "network0", "type": "ipv4_dhcp", "link": "tap1", "network_id": "net0"}


def subport(vlan=100, **changes):
    return {
        "port_id": f"sub{vlan}",
        "mac_address": "fa:16:3e:00:00:02",
        "segmentation_type": "vlan",
        "segmentation_id": vlan,
        "network_id": "net1",
        "cidrs": ["10.1.0.5/24"],
        "mtu": 1400,
    } | changes


def trunk(*subports, port_id="parent", mac=PARENT_MAC):
    details = {"trunk_id": None, "sub_ports": list(subports)}
    return msgspec.convert({"mac_address": mac, "port_id": port_id, "trunk_details": details}, TrunkEntry)


def network_data(*links):
    return json.dumps({"links": list(links or [NIC]), "networks": [DHCP], "services": []}).encode()


def merged(trunks, *links):
    return json.loads(add_vlan_links(network_data(*links), trunks))


def test_details_join_meta_and_the_rest_is_as_nova_sent_it():
    nova = {"uuid": "u", "meta": {"role": "caf\u00e9"}, "random_seed": "AA==", "devices": []}
    document = json.loads(add_trunk_details(json.dumps(nova).encode(), [trunk(subport())]))
    assert json.loads(document["meta"].pop(f"trunk_details::{PARENT_MAC}")) == {
        "mac_address": PARENT_MAC,
        "port_id": "parent",
        "trunk_details": {"trunk_id": None, "sub_ports": [subport()]},
    }
    assert list(document.items()) == list(nova.items())


@pytest.mark.parametrize("nova", [{}, {"meta": {f"trunk_details::{PARENT_MAC}": "the tenant's own"}}])
def test_details_are_the_hosts_whatever_meta_held(nova):
    document = json.loads(add_trunk_details(json.dumps(nova).encode(), [trunk()]))
    assert document["meta"] == {f"trunk_details::{PARENT_MAC}": json.dumps(msgspec.to_builtins(trunk()))}


def test_parents_with_one_mac_both_appear():
    meta = json.loads(add_trunk_details(b"{}", [trunk(port_id="b"), trunk(port_id="a")]))["meta"]
    assert {key: json.loads(value)["port_id"] for key, value in meta.items()} == {
        f"trunk_details::{PARENT_MAC}": "a",
        f"trunk_details::{PARENT_MAC}::b": "b",
    }


def test_with_nothing_to_add_the_bytes_are_unchanged():
    assert add_trunk_details(b'{ "uuid":1 }', []) == b'{ "uuid":1 }'
    assert add_trunk_details(b"{ }", [trunk(mac=None)]) == b"{ }"
    assert add_vlan_links(b"{ }", [trunk(subport())]) == b"{ }"


@pytest.mark.parametrize("default", [True, False])
@pytest.mark.parametrize(
    ("value", "choice"),
    [("true", True), (" True ", True), ("1", True), ("false", False), ("NO", False), ("maybe", None)],
)
def test_instance_metadata_overrides_the_default(value, choice, default):
    document = json.dumps({"meta": {"doorstep:trunk_links": value}}).encode()
    assert wants_links(document, default) is (default if choice is None else choice)
    assert wants_links(b"{}", default) is default


def test_a_subport_becomes_a_link_with_static_networks():
    document = merged([trunk(subport(cidrs=["10.1.0.5/24", "fd00::5/64"]))])
    assert document["links"] == [
        NIC,
        {
            "id": "tap1.100",
            "type": "vlan",
            "vif_id": "sub100",
            "vlan_link": "tap1",
            "vlan_id": 100,
            "vlan_mac_address": "fa:16:3e:00:00:02",
            "mtu": 1400,
        },
    ]
    assert document["networks"][0] == DHCP
    assert [(n["type"], n["ip_address"], n["netmask"], n["routes"]) for n in document["networks"][1:]] == [
        ("ipv4", "10.1.0.5", "255.255.255.0", []),
        ("ipv6", "fd00::5", "ffff:ffff:ffff:ffff::", []),
    ]


@pytest.mark.parametrize(
    ("parent", "own", "expected"),
    [(1442, 9000, 1442), (1442, 1300, 1300), (None, 1300, None), (1442, None, None)],
)
def test_mtu_follows_nova_and_never_exceeds_the_parents(parent, own, expected):
    assert merged([trunk(subport(mtu=own))], NIC | {"mtu": parent})["links"][1].get("mtu") == expected


@pytest.mark.parametrize("unusable", [{"mac_address": None}, {"segmentation_id": 0}, {"segmentation_type": "inherit"}])
def test_an_incomplete_subport_is_left_out_and_the_others_stay(unusable):
    links = merged([trunk(subport(5, **unusable), subport(6))])["links"]
    assert [link["id"] for link in links] == ["tap1", "tap1.6"]


def test_the_parent_is_found_by_port_and_by_mac_only_where_no_port_is_named():
    twin = NIC | {"id": "tap2", "vif_id": "twin"}
    assert merged([trunk(subport(), port_id="twin")], NIC, twin)["links"][2]["vlan_link"] == "tap2"
    assert merged([trunk(subport(), port_id="without-subnet")])["links"] == [NIC]
    unnamed = {"id": "a", "type": "phy", "ethernet_mac_address": PARENT_MAC.upper()}
    assert merged([trunk(subport())], unnamed)["links"][1]["vlan_link"] == "a"
    assert len(merged([trunk(subport())], unnamed, unnamed | {"id": "b"})["links"]) == 2


def test_an_id_in_use_is_not_reused():
    links = merged([trunk(subport())], NIC, NIC | {"id": "tap1.100", "vif_id": "other"})["links"]
    assert len({link["id"] for link in links}) == 3


def test_a_full_trunk():
    document = merged([trunk(*map(subport, range(1, 4095)))])
    assert [link["vlan_id"] for link in document["links"][1:]] == list(range(1, 4095))
    assert len(document["networks"]) == 4095


@pytest.mark.parametrize("bad", [b"", b"<html>secret", b"[]", b"\xff", b"[" * 100_000], ids=lambda bad: bad[:6])
@pytest.mark.parametrize("function", [add_trunk_details, add_vlan_links, wants_links])
def test_what_is_not_a_json_object_is_refused(function, bad):
    with pytest.raises(ValueError, match=r"_data\.json is not (JSON|a JSON object)$"):
        function(bad, [trunk(subport())])


def test_a_wrong_shape_is_refused():
    with pytest.raises(ValueError, match='"meta"'):
        add_trunk_details(b'{"meta": []}', [trunk()])
    with pytest.raises(ValueError, match='"links"'):
        add_vlan_links(b'{"links": [{"type": "ovs"}]}', [trunk()])


subports = st.builds(
    subport,
    st.integers(0, 6),
    mac_address=st.sampled_from([None, PARENT_MAC, "fa:16:3e:00:00:02"]),
    network_id=st.sampled_from([None, "net1"]),
    cidrs=st.none() | st.lists(st.builds("{}/{}".format, st.ip_addresses(), st.integers(8, 32)), max_size=3),
    mtu=st.none() | st.integers(68, 9000),
)
trunks = st.builds(
    lambda members, port_id: trunk(*members, port_id=port_id),
    st.lists(subports, max_size=5),
    st.sampled_from(["parent", "absent"]),
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(trunks, max_size=3))
def test_the_merged_document_is_always_whole(given_trunks):
    before = copy.deepcopy(given_trunks)
    once = add_vlan_links(network_data(), given_trunks)
    assert add_vlan_links(once, given_trunks) == once
    assert given_trunks == before
    document = json.loads(once)
    (nic, *vlans), (dhcp, *networks) = document["links"], document["networks"]
    assert (nic, dhcp) == (NIC, DHCP)
    assert len({vlan["vlan_id"] for vlan in vlans}) == len({vlan["id"] for vlan in vlans}) == len(vlans)
    assert len({network["id"] for network in networks}) == len(networks)
    for vlan in vlans:
        assert vlan["vlan_link"] == "tap1" and vlan["vlan_mac_address"] and vlan.get("mtu", 0) <= 1442
    for network in networks:
        assert network["link"] in {vlan["id"] for vlan in vlans}
        assert network["type"] == f"ipv{ipaddress.ip_address(network['ip_address']).version}"
        assert isinstance(network["network_id"], str) and network["netmask"] != "255.255.255.255"
