"""What the flows say."""

import pytest

from doorstep.agent.plan.flows import direct as flows
from doorstep.agent.plan.flows import steering
from doorstep.agent.plan.nics import claim_of, plan_nics
from doorstep.agent.plan.slots import Slot
from doorstep.agent.snapshot import Skipped
from doorstep.common.contracts.devices import BridgePort, MetadataPort
from doorstep.common.model.addresses import GATEWAY_MAC, LINK_LOCAL, POOL_MAC, alias_prefix, slot_of
from tests.unit.support import INSTANCES, METADATA_PORT, a_port, planned

ATTACHMENT, GATEWAY, PATCH = 11, 22, 33
MAC, LABEL = "fa:16:3e:00:00:00", "0e:00:00:00:00:aa"
ON_BRIDGE = BridgePort("br-int", 4)


def leaves_by(port):
    return f"set_field:{port:#x}->reg6,set_field:0x5->reg0,resubmit(,0)"


def slots_of(port):
    return [Slot(address, 0xAA + n, 0x101 + n) for n, address in enumerate((LINK_LOCAL, *port.addresses))]


def flows_with(words, port):
    return [each for each in flows.port_flows(port, slots_of(port), ATTACHMENT, GATEWAY) if words in each.match]


def all_flows(*ports):
    return [each for group in planned(*ports)[0].flows.values() for each in group]


def test_a_request_takes_its_slots_address_and_the_reply_goes_to_the_mac_on_record():
    [request], [reply] = flows_with("ip_src=10.0.0.5,", a_port()), flows_with("ip_dst=240.0.1.2", a_port())
    assert str(request) == (
        f"cookie=0xd100000000ab0102,table=0,priority=200,in_port=11,dl_src={MAC},vlan_tci=0/0x1fff,"
        "ip,ip_src=10.0.0.5,ip_dst=169.254.169.254,actions=set_field:240.0.1.2->ip_src,"
        f"set_field:0x101->reg1,set_field:{POOL_MAC}->eth_src,set_field:{GATEWAY_MAC}->eth_dst,{leaves_by(22)}"
    )
    assert str(reply) == (
        "cookie=0xd100000000ab0102,table=0,priority=200,in_port=22,ip,ip_dst=240.0.1.2,"
        f"actions=set_field:10.0.0.5->ip_dst,set_field:{METADATA_PORT.mac}->eth_src,set_field:{MAC}->eth_dst,"
        + leaves_by(11)
    )


def test_a_link_local_guest_keeps_its_interface_id():
    [request] = flows_with("ipv6_src=fe80::/ffff:ffff:ffff:ffff::", a_port())
    assert request.actions.startswith("load:0xfe80000100010101->ipv6_src[64..127],")


def test_an_ipv6_address_that_is_written_with_dots_gets_ipv6_flows():
    [request] = flows_with("src=::ffff:10.0.0.5,", a_port(addresses=("::ffff:10.0.0.5",)))
    assert request.match.endswith("ipv6,ipv6_src=::ffff:10.0.0.5,ipv6_dst=fe80::a9fe:a9fe")
    assert request.actions.startswith("set_field:fe80:1:1:102::1->ipv6_src,")


def test_arp_is_answered_for_the_metadata_address_and_the_next_hops_alone():
    for ingress in (METADATA_PORT, ON_BRIDGE):
        asked = [each for each in all_flows(a_port(ingress=ingress, next_hops=("10.0.0.2",))) if "arp_op" in each.match]
        assert [each.match.rpartition("=")[2] for each in asked] == ["169.254.169.254", "10.0.0.2"]


@pytest.mark.parametrize("is_ovn", [True, False])
def test_flows_grow_with_the_sum_of_a_vms_nics_and_addresses(is_ovn):
    def count(nics, addresses):
        ports = [
            a_port(
                nic,
                instance_id=INSTANCES[0],
                ingress=METADATA_PORT if is_ovn else BridgePort("br-int", nic + 1),
                addresses=tuple(f"10.0.{nic}.{number}" for number in range(addresses)),
            )
            for nic in range(nics)
        ]
        found = all_flows(*ports)
        assert len({each.match for each in found}) == len(found)
        return len(found)

    assert count(30, 8) - count(20, 8) == count(20, 8) - count(10, 8) == 10 * (count(3, 8) - count(2, 8))
    assert count(30, 9) - count(30, 8) <= 30 * 6


def test_no_two_flows_clash_however_many_nics_and_equal_addresses_a_vm_has():
    same = {"instance_id": INSTANCES[0], "addresses": ("10.0.0.5",), "interface": None}
    for ingress in (lambda n: MetadataPort(f"meta{n % 2}", METADATA_PORT.mac), lambda n: BridgePort("br-int", n + 1)):
        found = all_flows(*(a_port(n, ingress=ingress(n), **same) for n in range(256)))
        assert len({each.match for each in found}) == len(found)


def test_only_a_nic_that_the_hypervisor_vouches_for_shares_its_vms_addresses():
    def has_sibling(**other):
        ports = a_port(0), a_port(1, instance_id=INSTANCES[0], **other)
        return plan_nics([claim_of(port) for port in ports])["port0"].has_siblings

    assert has_sibling()
    assert not any(
        has_sibling(**each) for each in ({"vouched": False}, {"project_id": "q"}, {"parent_port_id": "port0"})
    )


def test_an_alias_leads_back_to_its_slot():
    assert (alias_prefix(0x102, "10.0.0.5"), alias_prefix(0x102, "fd00::5")) == ("241.1.2.0/24", "fe80:1:2:102::/64")
    assert slot_of("241.1.2.77") == slot_of("fe80:1:2:102::4d") == 0x102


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
