"""What the flows and the tripwires say."""

from msgspec.structs import replace

from doorstep.agent.host.tripwires import transactions
from doorstep.agent.plan import flows, steering
from doorstep.agent.plan.slots import Slot
from doorstep.agent.snapshot import Skipped
from doorstep.common.contracts.devices import BridgePort
from doorstep.common.model.addresses import GATEWAY_MAC, LINK_LOCAL, POOL_MAC
from doorstep.common.ovsdb.database import as_uuid
from tests.unit.support import INSTANCES, METADATA_PORT, TAPS, a_port, planned

ATTACHMENT, GATEWAY, PATCH = 11, 22, 33
MAC, LABEL = "fa:16:3e:00:00:00", "0e:00:00:00:00:aa"
ON_BRIDGE = BridgePort("br-int", 4)


def slots_of(port):
    return [Slot(address, 0xAA + n, 0x101 + n) for n, address in enumerate((LINK_LOCAL, *port.addresses))]


def flows_with(words, port):
    return [each for each in flows.port_flows(port, slots_of(port), ATTACHMENT, GATEWAY) if words in each.match]


def test_a_request_takes_its_slots_address_and_the_reply_goes_to_the_mac_on_record():
    [request], [reply] = flows_with("ip_src=10.0.0.5,", a_port()), flows_with("ip_dst=240.0.1.2", a_port())
    assert str(request) == (
        f"cookie=0xd100000000ab0102,table=0,priority=200,in_port=11,dl_src={MAC},vlan_tci=0/0x1fff,"
        "ip,ip_src=10.0.0.5,ip_dst=169.254.169.254,actions=set_field:240.0.1.2->ip_src,"
        f"set_field:{POOL_MAC}->eth_src,set_field:{GATEWAY_MAC}->eth_dst,output:22"
    )
    assert str(reply) == (
        "cookie=0xd100000000ab0102,table=0,priority=200,in_port=22,ip,ip_dst=240.0.1.2,"
        f"actions=set_field:10.0.0.5->ip_dst,set_field:{METADATA_PORT.mac}->eth_src,set_field:{MAC}->eth_dst,output:11"
    )


def test_a_link_local_guest_keeps_its_interface_id():
    [request] = flows_with("ipv6_src=fe80::/ffff:ffff:ffff:ffff::", a_port())
    assert request.actions.startswith("load:0xfe80000100010101->ipv6_src[64..127],")


def test_an_ipv6_address_that_is_written_with_dots_gets_ipv6_flows():
    [request] = flows_with("src=::ffff:10.0.0.5,", a_port(addresses=("::ffff:10.0.0.5",)))
    assert request.match.endswith("ipv6,ipv6_src=::ffff:10.0.0.5,ipv6_dst=fe80::a9fe:a9fe")
    assert request.actions.startswith("set_field:fe80:1:1:102::1->ipv6_src,")


def test_arp_is_answered_for_the_metadata_address_and_the_next_hops_alone():
    asked = [each.match.rpartition("=")[2] for each in flows_with("arp_op=1", a_port(next_hops=("10.0.0.2",)))]
    assert asked == ["169.254.169.254", "10.0.0.2"]


def test_on_a_patch_link_a_label_stands_for_the_guests_port_number():
    port = a_port(ingress=ON_BRIDGE)
    *requests, reply = steering.port_steering(port, ON_BRIDGE, slots_of(port), PATCH)
    assert all("in_port=4," in each.match for each in requests)
    assert {each.actions for each in requests} == {f"set_field:{LABEL}->eth_dst,output:33"}
    assert (reply.match.partition(",")[2], reply.actions[-8:]) == (f"in_port=33,dl_src={LABEL}", "output:4")
    assert all(f"dl_dst={LABEL}" in each.match for each in flows_with("in_port=11,", port))


def test_a_skipped_ports_metadata_packets_are_dropped():
    plan, _ = planned(Skipped("port0", "bad", bridge_port=ON_BRIDGE))
    assert [(each.match.partition(",")[2], each.actions) for each in plan.steering["br-int"]["port0"]] == [
        ("in_port=4,ip,nw_dst=169.254.169.254", "drop"),
        ("in_port=4,ipv6,ipv6_dst=fe80::a9fe:a9fe", "drop"),
    ]


def test_a_tripwire_cuts_the_attachment_once_the_guest_has_gone_and_another_vm_has_its_mac():
    tap = replace(TAPS["tap0"], vm_id=INSTANCES[0], vm_key="vm-id")
    twin = a_port(1, mac=MAC, network_id="net1")
    plan, switch = planned(a_port(), twin, interfaces={"tap0": tap, "tap1": replace(TAPS["tap1"], attached_mac=MAC)})
    [[gone, newcomer, cut]] = transactions(plan.tripwires["tap0"])
    assert (gone["until"], gone["rows"], newcomer["until"], newcomer["rows"]) == ("==", [], "!=", [])
    assert gone["where"] == [
        ["_uuid", "==", as_uuid(0)],
        ["external_ids", "includes", ["map", [["vm-id", INSTANCES[0]]]]],
    ]
    assert newcomer["where"] == [
        ["external_ids", "includes", ["map", [["attached-mac", MAC]]]],
        ["external_ids", "excludes", ["map", [["vm-uuid", INSTANCES[0]], ["vm-id", INSTANCES[0]]]]],
        ["_uuid", "!=", as_uuid(1)],
    ]
    attachment = switch.own_interfaces[plan.ports["port0"].attachment.inner]
    assert cut["mutations"] == [["ports", "delete", as_uuid(attachment.port_uuid)]]


def test_an_interface_with_the_guests_mac_is_spared_unless_its_port_is_not_known_yet():
    interfaces = {name: replace(each, attached_mac=MAC) for name, each in TAPS.items()}
    known, unknown = Skipped("port1", "bad", interface="tap1"), Skipped("port2", "", interface="tap2", waiting=True)
    assert planned(a_port(), known, unknown, interfaces=interfaces)[0].tripwires["tap0"].twins == (1, 3, 4)


def test_on_the_ovs_driver_the_newcomer_must_have_the_guests_port_number_too():
    wire = planned(a_port(ingress=ON_BRIDGE))[0].tripwires["tap0"]
    assert [each[1]["where"][-1] for each in transactions(wire)] == [["ofport_request", "==", 4], ["ofport", "==", 4]]
