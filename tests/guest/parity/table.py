"""The guests: what Neutron lets a tenant do, and what owners do inside their VMs.

Each function boots what it needs, and returns a question for each of its rows. A question is true
when the guest is served, and fails when the guest gets another's data.
"""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from lab import guest_setups as setups
from lab.guest import METADATA
from lab.system import ip, sysctl, wait_until
from lab.traffic import META_DATA
from tests.guest.parity.site import Network

OPEN = {"port_security_enabled": False}
# The only MACs that Neutron 29 accepts in an address pair, besides the port's own.
_VRRP = "00:00:5e:00:01:"
_PATIENCE = {"connect_timeout": 2.5, "timeout": 30}


@dataclass(frozen=True)
class Served:
    # None where chance decides.
    by_stock: bool | None
    by_doorstep: bool
    # The words under which docs/migrate.md explains the loss.
    exception: str | None = None


BOTH, ONLY_DOORSTEP, NEITHER = Served(True, True), Served(False, True), Served(False, False)
# The stock agent's answer depends on a race, such as that for a router's advertisement, or on Neutron's release.
AT_LEAST_DOORSTEP = Served(None, True)
OTHER_MAC = Served(True, False, "ignores frames for its port's MAC")
LENT_MAC = Served(None, False, "another VM's address pair names its MAC")
LATE_ADDRESS = Served(True, False, "beyond its port's first 256")

ROWS: dict[str, Served] = {}
BOOTS: list[Callable] = []


def rows(**expected):
    """The function returns the questions in this order."""

    def add(boot):
        ROWS.update(expected)
        BOOTS.append(lambda site: dict(zip(expected, boot(site), strict=True)))
        return boot

    return add


def asks(nic, guest=None, **options):
    def question():
        answer = (guest or nic.guest).answer_or_none(META_DATA, **_PATIENCE, **options)
        if answer is None or answer.status != 200:
            return False
        assert json.loads(answer.body)["uuid"] == nic.instance_id
        return True

    return question


def pings(nic, **options):
    return lambda: nic.guest.pings(timeout=2, **options)


def sends(nic, request):
    """For what http.client would not write. Any answer but the guest's own document is false."""

    def question():
        try:
            with nic.guest.connect(timeout=_PATIENCE["connect_timeout"]) as connection:
                connection.settimeout(_PATIENCE["timeout"])
                connection.sendall(request.replace("PATH", META_DATA).encode())
                return nic.instance_id.encode() in connection.makefile("rb").read()
        except OSError:
            return False

    return question


@rows(
    through_the_metadata_port=BOTH,
    ipv6_link_local=BOTH,
    ipv6_from_the_fixed_address=AT_LEAST_DOORSTEP,
    ping_ipv4=BOTH,
    ping_ipv6=BOTH,
    http_1_0_without_a_host=BOTH,
    absolute_url_as_for_a_proxy=BOTH,
    large_cookie=ONLY_DOORSTEP,
    doubled_slashes=BOTH,
)
def plain(site):
    vm = site.boot()
    return (
        *(asks(vm), asks(vm, family=6), asks(vm, family=6, source=vm.address(6))),
        *(pings(vm), pings(vm, family=6)),
        sends(vm, "GET PATH HTTP/1.0\r\n\r\n"),
        sends(vm, f"GET http://{METADATA[4]}PATH HTTP/1.1\r\nHost: {METADATA[4]}\r\nConnection: close\r\n\r\n"),
        asks(vm, headers={"Cookie": "c" * 7000}),
        sends(vm, "GET /openstack//latest//meta_data.json HTTP/1.0\r\n\r\n"),
    )


@rows(on_link=BOTH, interface_that_names_no_vm=BOTH)
def on_link(site):
    return asks(site.boot(on_link=True)), asks(site.boot(vouched=False))


@rows(
    default_route=BOTH,
    ping_through_the_router=BOTH,
    default_route_from_the_second_subnet=BOTH,
    masqueraded_pod=BOTH,
)
def routed(site):
    first, second = site.boot(), site.boot(fixed_ips=[{"subnet_id": site.usual.subnets[1]["id"]}])
    for vm, subnet in zip((first, second), site.usual.subnets, strict=False):
        setups.keep_only_a_default_route(vm.guest, subnet["gateway_ip"])
    return asks(first), pings(first), asks(second), asks(first, setups.add_pod(first.guest, masquerade=True))


def _advertised(vm):
    setups.take_advertised_route(vm.guest)
    wait_until(lambda: setups.has_advertised_route(vm.guest), "the advertised route", 120, interval=0.2)
    # A DHCPv6 client would bring back the address that went with the link.
    ip(*(f"address replace {cidr} dev eth0" for cidr in vm.guest.cidrs), namespace=vm.guest.namespace)
    return vm


@rows(
    advertised_route=BOTH, advertised_route_from_the_fixed_address=AT_LEAST_DOORSTEP, ping_by_the_advertised_route=BOTH
)
def advertised_route(site):
    vm = _advertised(site.boot())
    return asks(vm, family=6), asks(vm, family=6, source=vm.address(6)), pings(vm, family=6)


@rows(ipv6_only_on_link=BOTH, ipv6_only_advertised_route=BOTH)
def ipv6_only(site):
    return asks(site.boot(site.ipv6_only), family=6), asks(_advertised(site.boot(site.ipv6_only)), family=6)


@rows(port_security_off=BOTH, private_link_local_address=ONLY_DOORSTEP, routed_pod=NEITHER, through_a_router_vm=BOTH)
def port_security_off(site):
    vm, behind = site.boot(**OPEN), site.boot()
    ip("address add fe80::1234:5678:9abc:def0/64 dev eth0 preferred_lft 0", namespace=vm.guest.namespace)
    pod = setups.add_pod(vm.guest)
    setups.route_metadata(behind.guest, vm.address())
    return asks(vm), asks(vm, family=6, source="fe80::1234:5678:9abc:def0"), asks(vm, pod), asks(behind)


@rows(first_of_300_addresses=BOTH, sixty_fifth_of_300_addresses=BOTH, last_of_300_addresses=LATE_ADDRESS)
def many_addresses(site):
    addresses = [f"10.0.{2 + number // 150}.{100 + number % 150}" for number in range(300)]
    vm = site.boot(fixed_ips=[{"ip_address": address} for address in addresses])
    return [asks(vm, source=addresses[index]) for index in (0, 64, -1)]


@rows(address_in_a_second_subnet=BOTH)
def two_subnets(site):
    vm = site.boot(fixed_ips=[{"subnet_id": subnet["id"]} for subnet in site.usual.subnets[:2]])
    return [asks(vm, source=next(cidr for cidr in vm.guest.cidrs if cidr.startswith("10.0.8.")).partition("/")[0])]


@rows(bridge_with_the_ports_mac=BOTH)
def bridge_with_port_security(site):
    vm = site.boot()
    setups.move_to_bridge(vm.guest, vm.guest.mac, site.usual.next_hop)
    return [asks(vm)]


@rows(
    bridge_with_its_own_mac=BOTH,
    ping_from_a_bridge=BOTH,
    bridge_from_the_fixed_ipv6_address=AT_LEAST_DOORSTEP,
    bridge_from_its_own_link_local_address=NEITHER,
    bridge_on_link=BOTH,
    bridge_on_a_vlan_transparent_network=BOTH,
)
def bridges(site):
    vm, direct, transparent = (site.boot(each, **OPEN) for each in (site.usual, site.usual, site.transparent))
    for each, via in ((vm, site.usual.next_hop), (direct, None), (transparent, site.transparent.next_hop)):
        setups.move_to_bridge(each.guest, setups.made_up_mac(), via)
    by_ipv6 = asks(vm, family=6, source=vm.address(6)), asks(vm, family=6)
    return asks(vm), pings(vm), *by_ipv6, asks(direct), asks(transparent)


@rows(
    nic_with_another_mac=OTHER_MAC,
    macvlan=BOTH,
    nic_with_the_mac_of_its_address_pair=replace(OTHER_MAC, by_stock=None),
)
def other_macs(site):
    changed, macvlan, paired = site.boot(**OPEN), site.boot(**OPEN), site.boot(on_link=True)
    setups.change_mac(changed.guest, setups.made_up_mac())
    setups.move_to_macvlan(macvlan.guest, setups.made_up_mac(), site.usual.next_hop)
    site.allow(paired, f"10.0.0.0/24 {_VRRP}01")
    setups.change_mac(paired.guest, f"{_VRRP}01")
    return asks(changed), asks(macvlan), asks(paired)


@rows(second_nics_address_through_the_first=AT_LEAST_DOORSTEP, second_nic_over_ipv6=BOTH)
def two_nics(site):
    first = site.boot(**OPEN)
    second = site.boot(beside=first, **OPEN)
    return asks(first, source=second.address()), asks(second, family=6)


@rows(bond_from_its_first_address=BOTH, bond_from_its_second_address=BOTH, bond_over_ipv6=AT_LEAST_DOORSTEP)
def bond(site):
    first = site.boot(**OPEN)
    second = site.boot(beside=first, **OPEN)
    setups.bond(first.guest, second.guest)
    return asks(first), asks(first, source=second.address()), asks(first, family=6, source=second.address(6))


@rows(nic_whose_mac_its_sibling_may_use=AT_LEAST_DOORSTEP)
def nics_that_share_a_mac(site):
    # OVN may deliver replies to either NIC, and the second would know of no connection that they belong to.
    first = site.boot(mac_address=f"{_VRRP}02", security_groups=[site.stateless_group])
    second = site.boot(beside=first, security_groups=[site.stateless_group])
    site.allow(second, f"{first.address()} {first.guest.mac}")
    setups.bond(first.guest, second.guest)
    return [asks(first)]


@rows(address_of_a_nic_on_another_network=ONLY_DOORSTEP)
def two_networks(site):
    first = site.boot()
    second = site.boot(site.isolated, beside=first)
    site.allow(first, second.address())
    sysctl(first.guest.namespace, ipv4__conf__all__rp_filter=1)
    return [asks(first, source=second.address())]


@rows(vrrp_master=AT_LEAST_DOORSTEP, vrrp_backup=AT_LEAST_DOORSTEP, virtual_address=NEITHER, any_address_allowed=BOTH)
def address_pairs(site):
    master, backup, gateway = site.boot(), site.boot(), site.boot()
    for vm in (master, backup):
        site.allow(vm, "10.0.1.250", f"10.0.1.251 {_VRRP}03")
    ip("address add 10.0.1.250/22 dev eth0", namespace=master.guest.namespace)
    site.allow(gateway, "0.0.0.0/0")
    return asks(master), asks(backup), asks(master, source="10.0.1.250"), asks(gateway)


@rows(port_that_may_use_a_neighbours_mac=BOTH, that_neighbour=LENT_MAC)
def borrowed_mac(site):
    # The stock agent reads only the MAC that sorts first.
    borrower, lender = site.boot(mac_address="00:00:00:00:00:04"), site.boot(mac_address=f"{_VRRP}04")
    site.allow(borrower, f"10.0.1.230 {lender.guest.mac}")
    return asks(borrower), asks(lender)


@rows(vlan_transparent_network=BOTH, port_of_another_project=BOTH, stateless_security_group=BOTH)
def networks_and_groups(site):
    stateless = site.boot(security_groups=[site.stateless_group])
    stranger = site.boot(project_id=site.cloud.neutron.client().project_id)
    return asks(site.boot(site.transparent)), asks(stranger), asks(stateless)


@rows(large_user_data_at_a_small_mtu=BOTH, large_user_data_behind_a_narrow_link=BOTH)
def small_mtu(site):
    user_data = random.Random(1).randbytes(24000).hex().encode()
    vm, router = site.boot(site.isolated, user_data=user_data), site.boot(user_data=user_data)

    def question(guest):
        answer = guest.answer_or_none("/openstack/latest/user_data", **_PATIENCE)
        return answer is not None and answer.body == user_data

    return [partial(question, each) for each in (vm.guest, setups.add_site_behind_a_narrow_link(router.guest))]


@rows(subnet_without_dhcp=ONLY_DOORSTEP, neither_dhcp_nor_port_security=NEITHER)
def without_dhcp(site):
    static = [{"subnet_id": site.isolated.subnets[1]["id"]}]
    return [asks(site.boot(site.isolated, fixed_ips=static, **fields)) for fields in ({}, OPEN)]


@rows(port_without_an_address=BOTH, port_with_only_an_address_pair=AT_LEAST_DOORSTEP)
def without_an_address(site):
    bare, paired = site.boot(site.ipv6_only, fixed_ips=[]), site.boot(site.ipv6_only, fixed_ips=[])
    site.allow(paired, "fd00:2::99 00:00:5e:00:02:05")
    return asks(bare, family=6), asks(paired, family=6)


@rows(address_that_a_neighbour_may_use=BOTH)
def lent_address(site):
    vm, standby = site.boot(), site.boot()
    site.allow(standby, vm.address())
    return [asks(vm)]


@rows(port_with_an_ipv4_mapped_address=BOTH)
def mapped_address(site):
    network = Network(site.tenant, {"10.3.0.0/24": {}, "::ffff:10.3.0.0/120": {"enable_dhcp": False}})
    return [asks(site.boot(network, fixed_ips=[{"subnet_id": subnet["id"]} for subnet in network.subnets]))]


@rows(trunk_parent=BOTH)
def trunk(site):
    vm, subport = site.boot(), site.tenant.create("port", network_id=site.isolated.id)
    subports = [{"port_id": subport["id"], "segmentation_type": "vlan", "segmentation_id": 7}]
    site.tenant.create("trunk", port_id=vm.port["id"], sub_ports=subports)
    return [asks(vm)]
