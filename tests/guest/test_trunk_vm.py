"""A real VM on a real Neutron trunk: systemd, cloud-init, netplan, and the cloud-config from the manual.

It boots with every guard of the metadata policy on.
"""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from doorstep.guest.documents import METADATA_IPV4
from doorstep.guest.install import INSTALLED_TOOL, UNIT
from doorstep.guest.join import single_file
from doorstep.guest.reconcile import STATE_FILE
from lab.guards import EVERY_GUARD, TOKEN, TOKEN_PATH, TTL, USER_DATA
from lab.traffic import META_DATA
from lab.vm import cloud_image
from lab.vm.machine import Machine

pytestmark = pytest.mark.timeout(600)

MANUAL = Path(__file__).parents[2] / "docs/trunks.md"
SNIPPET = re.search(r"```yaml\n(#cloud-config\n.*?)```", MANUAL.read_text(), re.DOTALL)[1]
# Runs before the snippet, to show what cloud-init achieved alone.
FIRST_LOOK = "runcmd:\n  - ip -oneline address >/run/before-the-tool\n"
BOOT_VLAN = 100
CONTAINER = """
ip netns add pod
ip link add veth0 up type veth peer name eth0 netns pod
ip address add 172.30.0.1/24 dev veth0
printf 'link set eth0 up\naddress add 172.30.0.2/24 dev eth0\nroute add default via 172.30.0.1\n' | ip -n pod -batch -
echo 1 >/proc/sys/net/ipv4/ip_forward
iptables-legacy -t nat -A POSTROUTING -s 172.30.0.2 -j MASQUERADE
"""


@dataclass
class Tenant:
    vm: Machine
    nic: str
    trunk: dict
    boot_subport: dict
    boot_peer: str
    network: dict
    peer: list


def addresses(port):
    return [fixed["ip_address"] for fixed in port["fixed_ips"]]


@pytest.fixture(scope="module")
def booted(cloud):
    guarded = cloud.tenant.network("10.0.0.0/24", metadata_policy={**EVERY_GUARD, "boot_seconds": 86400})
    parent = cloud.port(guarded)
    trunk = cloud.trunk(parent)
    boot_network = cloud.tenant.network("10.1.0.0/24")
    boot_subport = cloud.port(boot_network)
    cloud.add_subport(trunk, boot_subport, BOOT_VLAN)
    network = cloud.tenant.network("10.2.0.0/24", "fd00:2::/64", mtu=1400)
    boot_peer, peer = (cloud.server(cloud.port(each)).port for each in (boot_network, network))
    user_data = SNIPPET.replace("runcmd:\n", FIRST_LOOK).encode()
    server = cloud.server(parent, name="router1", user_data=user_data, metadata={"doorstep:trunk_links": "true"})
    vm = cloud_image.boot(cloud.lab, server.guest)
    (route,) = json.loads(vm.run("ip", "-json", "route", "show", "default").stdout)
    yield Tenant(vm, route["dev"], trunk, boot_subport, addresses(boot_peer)[0], network, addresses(peer))
    vm.stop()


@pytest.fixture
def tenant(booted):
    yield booted
    # pytest shows this only for a test that failed.
    print(cloud_image.journal(booted.vm))


def wait_for_ping(vm, interface, address):
    ping = "ping", "-c", 1, "-W", 1, "-I", interface, address
    vm.wait_until(lambda: vm.succeeds(*ping), f"{address} to answer on {interface}")


def vital_routes(vm):
    routes = json.loads(vm.run("ip", "-json", "route", "show", "table", "all").stdout)
    return [route for route in routes if route["dst"] in ("default", METADATA_IPV4)]


def follow_a_subport(cloud, tenant, vlan, while_it_exists=lambda name: None):
    vm, name = tenant.vm, f"{tenant.nic}.{vlan}"
    vm.wait_until(lambda: len(vital_routes(vm)) == 2, "the NIC's default and metadata routes")
    routes = vital_routes(vm)
    port = cloud.port(tenant.network)
    expected = (vlan, port["mac_address"], True, set(cloud.tenant.cidrs(port)))

    def is_as_expected():
        found = vm.vlans().get(name)
        return found and (found.id, found.mac, found.up, found.cidrs) == expected

    cloud.add_subport(tenant.trunk, port, vlan)
    vm.wait_until(is_as_expected, f"{name} to be {expected}")
    for address in tenant.peer:
        wait_for_ping(vm, name, address)
    while_it_exists(name)
    assert is_as_expected()
    assert vital_routes(vm) == routes

    cloud.remove_subport(tenant.trunk, port)
    vm.wait_until(lambda: name not in vm.vlans(), f"{name} to go")
    assert list(vm.vlans()) == [f"{tenant.nic}.{BOOT_VLAN}"]
    assert vital_routes(vm) == routes


def test_cloud_init_boots_from_doorstep_and_raises_the_vlan(cloud, tenant):
    vm, name = tenant.vm, f"{tenant.nic}.{BOOT_VLAN}"
    assert vm.run("hostname").stdout == "router1\n"
    (cidr,) = cloud.tenant.cidrs(tenant.boot_subport)
    assert re.search(rf"{name} +inet {cidr} ", vm.run("cat", "/run/before-the-tool").stdout)
    wait_for_ping(vm, name, tenant.boot_peer)


def test_a_container_gets_no_secret_and_after_the_boot_nobody_does(cloud, tenant):
    """The tests that follow run after the boot too, where the tool needs a token."""
    vm, url = tenant.vm, f"http://{METADATA_IPV4}"

    def ask(path, *options):
        return vm.run("curl", "--silent", *options, url + path).stdout

    def expired_in_transit():
        return int(vm.run("awk", "/^Ip: [0-9]/ {print $5}", "/proc/net/snmp").stdout)

    vm.run("sh", "-ec", CONTAINER, timeout=300)
    try:
        in_pod = "ip", "netns", "exec", "pod", "curl", "--silent"
        assert json.loads(vm.run(*in_pod, url + META_DATA).stdout)["name"] == "router1"
        assert ask(USER_DATA).startswith("#cloud-config")
        assert "(hop_limit)" in vm.run(*in_pod, url + USER_DATA).stdout
        # The container now hides that it is forwarded.
        vm.run("ip", "netns", "exec", "pod", "sh", "-c", "echo 65 >/proc/sys/net/ipv4/ip_default_ttl")
        before = expired_in_transit()
        vm.run("sh", "-c", '"$@" </dev/null >/run/stolen 2>&1 &', "sh", *in_pod, "--no-buffer", url + USER_DATA)
        vm.wait_until(lambda: expired_in_transit() >= before + 3, "the VM to drop the reply and its repeats")
        assert vm.run("cat", "/run/stolen").stdout == ""
    finally:
        vm.run("sh", "-c", "ip netns pids pod | xargs -r kill; ip link delete veth0; ip netns delete pod")

    cloud.tenant.update("port", tenant.trunk["port_id"], metadata_policy={"boot_seconds": 1})
    vm.wait_until(lambda: "(tokens)" in ask(META_DATA), "the boot to end")
    with_token = "--header", f"{TOKEN}: {ask(TOKEN_PATH, '--request', 'PUT', '--header', f'{TTL}: 600')}"
    assert json.loads(ask(META_DATA, *with_token))["name"] == "router1"
    assert "(user_data)" in ask(USER_DATA, *with_token)


def test_the_snippet_installs_the_tool_and_a_second_install_disturbs_nothing(tenant):
    vm = tenant.vm
    assert vm.run("cat", INSTALLED_TOOL).stdout == single_file()
    vm.wait_until(lambda: vm.succeeds("systemctl", "is-active", UNIT), "the unit to start")
    assert vm.succeeds("systemctl", "is-enabled", UNIT)
    process = vm.run("systemctl", "show", "--property=MainPID", UNIT).stdout
    vm.run(INSTALLED_TOOL, "install")
    vm.run(INSTALLED_TOOL, "apply")
    assert vm.run(INSTALLED_TOOL, "apply").stdout == "Nothing to change.\n"
    assert vm.run("systemctl", "show", "--property=MainPID", UNIT).stdout == process
    assert tenant.boot_subport["id"] in vm.run(INSTALLED_TOOL, "show").stdout


def test_the_packaged_command_installs_the_same_single_file(tenant):
    vm = tenant.vm
    vm.run("rm", INSTALLED_TOOL)
    vm.run(Path(sys.executable).with_name("doorstep-guest"), "install")
    assert vm.run("cat", INSTALLED_TOOL).stdout == single_file()
    assert tenant.boot_subport["id"] in vm.run("/usr/bin/python3", "-IS", INSTALLED_TOOL, "show").stdout


def test_the_tool_repairs_the_mac_of_cloud_inits_vlan(tenant):
    vm, name = tenant.vm, f"{tenant.nic}.{BOOT_VLAN}"
    # As cloud-init 24.2 to 25.1 leave it.
    vm.ip(f"link set {name} address {vm.run('cat', f'/sys/class/net/{tenant.nic}/address').stdout.strip()}")
    vm.run(INSTALLED_TOOL, "apply")
    assert vm.vlans()[name].mac == tenant.boot_subport["mac_address"]
    wait_for_ping(vm, name, tenant.boot_peer)


def test_a_subport_comes_and_goes_and_the_nic_keeps_its_lease(cloud, tenant):
    follow_a_subport(cloud, tenant, 150)
    # The install's daemon-reload made netplan rewrite its files, so a reload of networkd would show.
    log = tenant.vm.run("journalctl", "--unit=systemd-networkd").stdout
    assert log.count("DHCPv4 address") == 1


def test_a_subport_comes_and_goes_beside_systemd_networkd(cloud, tenant):
    vm = tenant.vm
    # Many images have a file like this, which would take a second default route from the subport.
    vm.write("/etc/systemd/network/99-everything.network", "[Match]\nName=e*\n[Network]\nDHCP=yes\n")
    vm.run("networkctl", "reload")

    def is_left_alone(name):
        def state():
            return vm.run("networkctl", "list", "--no-legend", name).stdout.split()[-1]

        assert vm.wait_until(lambda: (now := state()) != "pending" and now, "networkd to decide") == "unmanaged"

    follow_a_subport(cloud, tenant, 200, is_left_alone)


def test_dhcp_from_ovn_brings_an_address_and_no_route(cloud, tenant):
    def was_leased(name):
        assert name in json.loads(tenant.vm.run("cat", STATE_FILE).stdout)["leases"]

    tenant.vm.run(INSTALLED_TOOL, "install", "--addresses", "dhcp")
    try:
        follow_a_subport(cloud, tenant, 300, was_leased)
    finally:
        tenant.vm.run(INSTALLED_TOOL, "install")


def test_the_unit_leaves_out_what_install_was_told_to(cloud, tenant):
    vm, port = tenant.vm, cloud.port(tenant.network)
    vm.run(INSTALLED_TOOL, "install", "--exclude", "500-599")
    try:
        vm.wait_until(lambda: "500-599" in vm.run("systemctl", "status", UNIT, check=False).stdout, "the restart")
        cloud.add_subport(tenant.trunk, port, 500)
        note = f"subport {port['id']} (VLAN 500) left alone: --exclude names it"
        vm.wait_until(lambda: note in vm.run("journalctl", "--unit", UNIT).stdout, "the unit to see the subport")
        assert list(vm.vlans()) == [f"{tenant.nic}.{BOOT_VLAN}"]
        cloud.remove_subport(tenant.trunk, port)
    finally:
        vm.run(INSTALLED_TOOL, "install")


def test_a_subport_comes_and_goes_beside_networkmanager(cloud, tenant):
    vm = tenant.vm
    vm.run("systemctl", "mask", "--now", "systemd-networkd.socket", "systemd-networkd.service")
    vm.run("ip", "address", "flush", "dev", tenant.nic, "scope", "global")
    # Ubuntu's package leaves Ethernet to netplan unless this file is overridden.
    vm.run("install", "-D", "/dev/null", "/etc/NetworkManager/conf.d/10-globally-managed-devices.conf")
    vm.run("systemctl", "start", "NetworkManager")

    def state(name):
        return vm.run("nmcli", "--get-values", "GENERAL.STATE", "device", "show", name, check=False).stdout

    def is_left_alone(name):
        vm.wait_until(lambda: "externally" in state(name), f"NetworkManager to leave {name} to its maker")

    vm.wait_until(lambda: state(tenant.nic) == "100 (connected)\n", "NetworkManager to take over the NIC")
    follow_a_subport(cloud, tenant, 400, is_left_alone)


def test_the_tool_finds_the_service_on_an_ipv6_only_network(cloud, tmp_path):
    parent = cloud.port(cloud.tenant.network("fd00:6::/64"))
    trunk, subport = cloud.trunk(parent), cloud.port(cloud.tenant.network("fd00:7::/64"))
    cloud.add_subport(trunk, subport, 7)
    guest = cloud.server(parent).guest
    program = tmp_path / "doorstep-guest.py"
    program.write_text(single_file())

    def ask(*words):
        return guest.run(sys.executable, "-IS", program, *words).stdout

    assert f"address add {cloud.tenant.cidrs(subport)[0]} dev eth0.7" in ask("apply", "--dry-run")
    assert ask("channels") == "No channels are open to this instance.\n"
