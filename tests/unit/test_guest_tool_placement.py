"""Where doorstep-guest puts each subport, among the bonds, bridges and VLANs of the VM's owner."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from doorstep.guest import tool
from doorstep.guest.documents import Subport, Trunk
from doorstep.guest.install import unit_text
from doorstep.guest.interfaces import Interface, with_bridge_tables
from doorstep.guest.placement import place
from doorstep.guest.plan import address_changes, corrections, protected_networks
from doorstep.guest.topology import Topology

MAC, SECOND_MAC = "fa:16:3e:00:00:01", "fa:16:3e:00:00:02"


def interface(name, kind="", **changes):
    return Interface(2, name, kind, MAC, None, 1500, True, None, None, None, None, [])._replace(**changes)


def subport(vlan, trunk=1, **changes):
    mac = f"fa:16:3e:{trunk:02x}:00:{vlan:02x}"
    return Subport(f"sub{trunk}-{vlan}", vlan, mac, [f"10.1.{vlan}.5/24"], None, "net")._replace(**changes)


def vlan(parent, number=10, **changes):
    return interface(f"{parent}.{number}", "vlan", parent=parent, vlan=number, mac=subport(number).mac)._replace(
        **changes
    )


def ours(parent, number=10, **changes):
    return vlan(parent, number, made_for="parent", **changes)


TRUNK = Trunk("parent", MAC, [subport(10)])
SUB_MAC = subport(10).mac
ETH0 = interface("eth0")
BOND = [
    interface("eth0", master="bond0", permanent_mac=MAC),
    interface("eth1", master="bond0", permanent_mac=SECOND_MAC),
    interface("bond0", "bond"),
]
BRIDGE = [interface("eth0", master="br0"), interface("br0", "bridge")]
BRIDGED_BOND = [*BOND[:2], interface("bond0", "bond", master="br0"), BRIDGE[1]]
FAILOVER = [interface("standby", master="eth0"), interface("primary", master="eth0"), ETH0]
IN_SWITCH = [interface("eth0", master="ovs-system"), interface("ovs-system", "openvswitch")]


def filtering(nic=(), bridge=(), tap=(), native=1):
    return [
        interface("eth0", master="br0", tagged=frozenset(nic), untagged=frozenset([1])),
        interface("br0", "bridge", filtering=True, tagged=frozenset(bridge), untagged=frozenset([native])),
        interface("tap0", "tun", master="br0", mac="02:00:00:00:00:09", untagged=frozenset(tap)),
    ]


def outcome(interfaces, trunks=(TRUNK,), chosen=None, exclusions=()):
    """Return what the tool would do, in a few words for each subport and each deletion."""
    here, elsewhere = ([each for each in interfaces if each.foreign is foreign] for foreign in (False, True))
    placement = place(trunks, here, chosen or {}, exclusions, elsewhere)
    words = [v.left_because or f"{'keep' if v.existing else 'make'} {v.name}" for v in placement.vlans]
    return words + [f"delete {each.name}" for each in placement.unwanted if each.made_for] + placement.problems


@pytest.mark.parametrize(
    ("interfaces", "expected"),
    [
        (BOND, ["make bond0.10"]),
        (BRIDGE, ["make br0.10"]),
        (BRIDGED_BOND, ["make br0.10"]),
        (FAILOVER, ["make eth0.10"]),
        ([interface("eth0", master="team0"), interface("team0", "team")], ["make team0.10"]),
        ([ETH0, interface("mv0", "macvlan", parent="eth0", mac=SECOND_MAC)], ["make eth0.10"]),
        ([*BRIDGED_BOND, vlan("bond0")], ["keep bond0.10"]),
        ([*BRIDGE, ours("eth0")], ["keep eth0.10"]),
        ([*BRIDGE, ours("eth0"), vlan("br0")], ["keep br0.10", "delete eth0.10"]),
        ([*BOND, vlan("eth1")], ["make bond0.10"]),
        ([*BOND, vlan("eth0"), vlan("bond0")], ["eth0.10 and bond0.10 both have that VLAN ID"]),
        ([*BRIDGE, vlan("eth0", name="pod", foreign=True)], ["it is served by pod"]),
        ([ETH0, vlan("eth0", 11, name="pod", foreign=True)], ["make eth0.10"]),
        ([ETH0, vlan("eth0"), interface("pod", "ipvlan", parent="eth0.10", foreign=True)], ["pod is built on eth0.10"]),
        ([*BRIDGE, interface("pod", "veth", mac=SUB_MAC, foreign=True)], ["its MAC is in use on pod"]),
        ([ETH0, interface("vm", "macvtap", parent="eth0", mac=SUB_MAC)], ["its MAC is in use on vm"]),
        ([BRIDGE[0]._replace(learned={SUB_MAC}), BRIDGE[1]], ["make br0.10"]),
        ([ETH0, ours("eth0", 11, mac=SUB_MAC)], ["make eth0.10", "delete eth0.11"]),
        ([ETH0, ours("eth0", 11), interface("mv0", "macvlan", parent="eth0.11")], ["make eth0.10"]),
        ([ETH0, vlan("eth0", mac="fa:16:3e:99:99:99")], ["keep eth0.10"]),
        (
            [ETH0, vlan("eth0", mac="00:00:5e:00:01:01")],
            [f"eth0.10 was given the MAC 00:00:5e:00:01:01, and the subport's is {SUB_MAC}"],
        ),
        (filtering(), ["make eth0.10"]),
        (filtering(nic=[10]), ["make eth0.10"]),
        (filtering(bridge=[10], tap=[10]), ["make eth0.10"]),
        (filtering(nic=[10], bridge=[10]), ["make br0.10"]),
        (filtering(nic=[10], native=10), ["br0 itself is on that VLAN"]),
        ([*filtering(nic=[10], tap=[10]), ours("eth0")], ["br0 passes that VLAN to tap0", "delete eth0.10"]),
        ([*filtering(nic=[10], bridge=[10], tap=[10]), ours("eth0")], ["make br0.10", "delete eth0.10"]),
    ],
)
def test_a_subport_goes_where_it_harms_nothing(interfaces, expected):
    assert outcome(interfaces) == expected


@pytest.mark.parametrize(
    ("interfaces", "taker"),
    [(IN_SWITCH, "ovs-system"), ([ETH0, interface("vm", "macvtap", parent="eth0", passthru=True)], "vm")],
)
def test_a_nic_whose_frames_go_out_of_sight_needs_the_owners_word(interfaces, taker):
    (problem,) = outcome([*interfaces, ours("eth0", 11)])
    assert f"left as it is: {taker} takes the frames of eth0" in problem
    assert outcome(interfaces, chosen={"parent": "eth0"}) == ["make eth0.10"]
    assert outcome(interfaces, exclusions=["parent"]) == outcome(interfaces, exclusions=["10"]) == []


@pytest.mark.parametrize("named", ["eth0", "bond0", "br0"])
def test_parent_may_name_any_layer(named):
    assert outcome(BRIDGED_BOND, chosen={"parent": named}) == ["make br0.10"]
    assert outcome([*BRIDGED_BOND, vlan("eth0")], chosen={"parent": named}) == ["keep eth0.10"]


def test_parents_with_one_mac_need_no_choice_in_a_bond_but_do_in_a_bridge():
    trunks = [TRUNK, Trunk("second", MAC, [subport(11, trunk=2)])]
    bond = [each._replace(permanent_mac=MAC) for each in BOND]
    assert outcome(bond, trunks) == ["make bond0.10", "make bond0.11"]
    assert "eth0 and eth1 share its MAC" in outcome([*BRIDGE, interface("eth1", master="br0")])[0]


@pytest.mark.parametrize("word", ["10", "1-10", "10-4094", "sub1-10", "parent", "net"])
def test_an_excluded_subport_loses_only_a_vlan_that_is_the_tools_alone(word):
    left = "--exclude names it"
    assert outcome([ETH0, ours("eth0")], exclusions=["7", word]) == [left, "delete eth0.10"]
    assert outcome([ETH0, vlan("eth0")], exclusions=[word]) == [left]
    assert outcome([ETH0, ours("eth0", master="br0"), BRIDGE[1]], exclusions=[word]) == [left]


def test_other_exclusions_leave_a_subport_in():
    assert outcome([ETH0], exclusions=["1", "100", "1-9", "11-99", "sub1", "network"]) == ["make eth0.10"]


@pytest.mark.parametrize("word", ["0", "4095", "20-10", "1-5000", "", "1,2", "a b", "$x"])
def test_a_bad_exclusion_is_refused(word, capsys):
    with pytest.raises(SystemExit, match="2"):
        tool.parse_options(["install", "--exclude", word])
    assert f"{word!r} is not a VLAN ID" in capsys.readouterr().err


def test_the_unit_gets_every_exclusion():
    uuid = "95D0E8C4-17FA-4B62-8C3D-E4A7B2F61C04"
    text = unit_text(tool.parse_options(["install", "--exclude", "5-9", "--exclude", uuid]))
    assert f'"--exclude" "5-9" "--exclude" "{uuid.lower()}"\n' in text


def test_the_mtu_of_an_adopted_vlan_is_never_raised():
    def commands(existing):
        return corrections(place([TRUNK._replace(subports=[subport(10, mtu=1400)])], [ETH0, existing], {}).vlans[0])

    assert commands(vlan("eth0", mtu=1300)) == []
    assert commands(vlan("eth0")) == commands(ours("eth0", mtu=1300)) == ["link set dev eth0.10 mtu 1400"]


def test_a_prefix_takes_no_traffic_from_the_owners_vlan():
    protected = protected_networks([vlan("eth0", cidrs=["10.1.0.5/16"])])
    assert address_changes("eth0.11", [], [], ["10.1.2.5/24"], protected)[0].endswith(" noprefixroute")
    assert "noprefixroute" not in address_changes("eth0.10", [], [], ["10.1.2.5/24"], protected)[0]


def test_the_service_is_asked_from_the_parents_side_of_every_stack():
    def uplinks(interfaces):
        return [each.name for each in Topology(interfaces).uplinks()]

    assert uplinks(BRIDGED_BOND) == uplinks(filtering()) == ["br0"]
    assert uplinks(FAILOVER) == ["eth0"]
    nic, bridge, _ = filtering(nic=[10, 11], bridge=[1, 11], native=10)
    interfaces = [
        nic,
        bridge._replace(cidrs=["10.1.10.5/24"]),
        vlan("br0", 1, cidrs=["10.0.0.5/24"]),
        vlan("br0", 11, master="br1"),
        interface("br1", "bridge", cidrs=["10.1.11.5/24"]),
        interface("mv0", "macvlan", parent="br1", cidrs=["10.1.11.6/24"]),
    ]
    assert uplinks(interfaces) == ["br0.1"]
    assert Topology(interfaces).subport_addresses() == {"10.1.10.5", "10.1.11.5", "10.1.11.6"}


@pytest.mark.parametrize(
    "table",
    [
        "port\tvlan ids\neth0\t 1 PVID Egress Untagged\n\t 10\n\t 11 PVID\n\ntap0\tNone\nbr0\t 12\n",
        "port   vlan-id  \neth0   1 Egress Untagged\n       10\n       11 PVID\nbr0    12\n",
    ],
)
def test_bridge_tables_are_read_from_old_and_new_iproute2(table):
    fdb = f"{SUB_MAC} dev eth0 vlan 1 master br0 \n{MAC} dev eth0 master br0 permanent\n{MAC} dev br0 self permanent\n"
    assert [(x.tagged, x.untagged, x.learned) for x in with_bridge_tables(BRIDGE, table, fdb)] == [
        ({10, 11}, {1}, {SUB_MAC}),
        ({12}, set(), set()),
    ]


IDS = st.sets(st.sampled_from([10, 11, 12]))


@st.composite
def guests(draw):
    """Draw a stack, up to two trunks, exclusions, and VLANs of any maker on any layer."""
    layers = draw(st.sampled_from([[ETH0], BOND, BRIDGE, BRIDGED_BOND]) | st.builds(filtering, IDS, IDS, IDS))
    trunks = [Trunk("parent", MAC, [subport(number) for number in sorted(draw(IDS))])]
    if BOND[1] in layers:
        macs = draw(st.sampled_from([1, 2]))
        subports = [subport(number, macs, port_id=f"twin{number}") for number in sorted(draw(IDS))]
        trunks.append(Trunk("other", SECOND_MAC, subports))
    interfaces = [*layers, interface("br9", "bridge", mac="02:00:00:00:00:01")]
    places = list(itertools.product([each.name for each in layers if each.kind != "tun"], [10, 11, 12]))
    for parent, number in draw(st.lists(st.sampled_from(places), unique=True, max_size=4)):
        made_for = draw(st.sampled_from([None, *(trunk.port_id for trunk in trunks)]))
        changes = draw(st.sampled_from([{}, {}, {"mac": MAC}, {"master": "br9"}, {"foreign": True}]))
        interfaces.append(vlan(parent, number, made_for=made_for, **changes))
    return interfaces, trunks, draw(st.lists(st.sampled_from(["10", "sub1-11", "other"]), max_size=1))


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(guests())
def test_no_plan_harms_the_owner_and_a_second_changes_nothing(guest):
    interfaces, trunks, exclusions = guest
    here, elsewhere = ([each for each in interfaces if each.foreign is foreign] for foreign in (False, True))
    placement = place(trunks, here, {}, exclusions, elsewhere)
    assert sorted(v.subport for v in placement.vlans) == sorted(s for trunk in trunks for s in trunk.subports)
    deleted = [each for each in placement.unwanted if each.made_for]
    assert not any(each.master for each in deleted)

    after = {each.name: each for each in here if each not in deleted}
    managed = [each for each in placement.vlans if not each.left_because]
    assert len({(each.parent.name, each.subport.vlan) for each in managed}) == len(managed)
    for each in managed:
        assert not {str(each.subport.vlan), each.subport.port_id, each.trunk.port_id} & set(exclusions)
        if each.existing:
            assert not each.existing.master and not each.existing.foreign
        else:
            # A new VLAN takes frames from those above it, and gets none if there is one on its trunk's NIC.
            nic = "eth0" if each.trunk.mac == MAC else "eth1"
            way = {nic, "bond0", "br0"}
            if after[nic].untagged and each.subport.vlan not in after[nic].tagged:
                way = {nic}
            assert not [x for x in [*after.values(), *elsewhere] if x.vlan == each.subport.vlan and x.parent in way]
        made_for = each.trunk.port_id if not each.existing or each.existing.made_for else None
        after[each.name] = vlan(
            each.parent.name, each.subport.vlan, name=each.name, mac=each.subport.mac, made_for=made_for
        )

    again = place(trunks, list(after.values()), {}, exclusions, elsewhere)
    assert not [each for each in again.unwanted if each.made_for]
    assert not [each for each in again.vlans if not each.left_because and (not each.existing or corrections(each))]
