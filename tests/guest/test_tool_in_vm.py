"""doorstep-guest on a kernel with VLANs, given answers and NICs that a healthy cloud never produces.

The VM has no NIC. Its `nic0` is a veth, and a file server on its loopback plays the service.
"""

import json
import re

import pytest

from doorstep.guest.join import single_file
from lab.site import Lab
from lab.vm.machine import Machine

PARENT_MAC, SECOND_MAC = "fa:16:3e:00:00:01", "fa:16:3e:00:00:02"
DOCUMENT = "/srv/doorstep/v1/trunks"
TOOL = "/srv/doorstep-guest.py"
URL = "http://127.0.0.1:8080"
FRESH_NICS = f"""
ip -o link show type veth | sed 's/^[0-9]*: \\([^@]*\\)@.*/link del dev \\1/' | ip -force -batch - 2>/dev/null
ip -batch - <<END
link add nic0 address {PARENT_MAC} mtu 1450 type veth peer name wire0 netns cloud
link set nic0 up
address add 10.0.0.5/24 dev nic0
route add default via 10.0.0.1
END
ip -n cloud link set wire0 up
"""


def subport(vlan, **changes):
    return {
        "port_id": f"sub{vlan}",
        "mac_address": f"fa:16:3e:01:{vlan >> 8:02x}:{vlan & 255:02x}",
        "segmentation_type": "vlan",
        "segmentation_id": vlan,
        "network_id": "net",
        "cidrs": [f"10.{1 + (vlan >> 8)}.{vlan & 255}.5/24"],
        "mtu": 1400,
    } | changes


def trunk(*subports, port_id="parent", mac=PARENT_MAC):
    return {"mac_address": mac, "port_id": port_id, "trunk_details": {"sub_ports": list(subports)}}


@pytest.fixture(scope="module")
def booted():
    with Lab() as lab:
        machine = Machine(lab, files={DOCUMENT: "{}", TOOL: single_file()})
        server = "busybox httpd -p 127.0.0.1:8080 -h /srv"
        machine.run("sh", "-ec", f"ip link set lo up; ip netns add cloud; modprobe 8021q; {server} >/dev/null 2>&1")
        yield machine


@pytest.fixture
def vm(booted):
    booted.run("sh", "-c", FRESH_NICS)
    return booted


def serve(vm, *trunks):
    vm.write(DOCUMENT, json.dumps({"trunks": trunks}))


def apply(vm, *options, status=0):
    done = vm.run("/usr/bin/python3", "-IS", TOOL, "apply", "--url", URL, *options, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_interfaces_follow_the_trunk_and_nothing_else_is_touched(vm):
    serve(vm, trunk(subport(100, cidrs=["10.1.100.5/24", "fd00:1::5/64"]), subport(200, mtu=9000)))
    assert "ip link add link nic0 name nic0.100" in apply(vm, "--dry-run")
    assert vm.vlans() == {}

    apply(vm)
    assert vm.vlans() == {
        "nic0.100": (100, "fa:16:3e:01:00:64", 1400, True, {"10.1.100.5/24", "fd00:1::5/64"}),
        "nic0.200": (200, "fa:16:3e:01:00:c8", 1450, True, {"10.1.200.5/24"}),
    }
    assert apply(vm) == "Nothing to change.\n"

    vm.ip("link add link nic0 name mine type vlan id 300", "address add 10.1.100.99/24 dev nic0.100")
    vm.ip("link set nic0.100 down mtu 1300")
    serve(vm, trunk(subport(100, mac_address=PARENT_MAC, cidrs=["10.1.100.6/24"])))
    apply(vm)
    assert vm.vlans() == {
        "nic0.100": (100, PARENT_MAC, 1400, True, {"10.1.100.6/24", "10.1.100.99/24"}),
        "mine": (300, PARENT_MAC, 1450, False, set()),
    }

    apply(vm, "--addresses", "none")
    assert vm.vlans()["nic0.100"].cidrs == {"10.1.100.99/24"}


def test_a_vlan_with_the_parents_mac_is_repaired_but_never_deleted(vm):
    vm.ip("link add link nic0 name nic0.100 up type vlan id 100", "address add 10.1.100.5/24 dev nic0.100")
    vm.ip("route add 192.0.2.0/24 via 10.1.100.1")
    serve(vm, trunk(subport(100)))
    apply(vm)
    repaired = {"nic0.100": (100, "fa:16:3e:01:00:64", 1400, True, {"10.1.100.5/24"})}
    assert vm.vlans() == repaired
    addresses = vm.run("ip", "address", "show", "nic0.100").stdout
    assert re.findall(r"fe80:\S+", addresses) == ["fe80::f816:3eff:fe01:64/64"]
    assert "192.0.2.0/24" in vm.run("ip", "route").stdout

    serve(vm, trunk())
    apply(vm)
    assert vm.vlans() == repaired


def test_an_overlapping_subport_takes_no_route(vm):
    before = vm.run("ip", "route").stdout
    serve(vm, trunk(subport(100, cidrs=["10.0.0.9/25"]), subport(200, cidrs=["169.254.0.9/16"])))
    apply(vm)
    assert [vlan.cidrs for vlan in vm.vlans().values()] == [{"10.0.0.9/25"}, {"169.254.0.9/16"}]
    assert vm.run("ip", "route").stdout == before


def test_an_ambiguous_or_missing_parent_holds_up_only_its_own_trunk(vm):
    long_name = "enp175s0f1np1v9"
    vm.ip(f"link add {long_name} address {SECOND_MAC} type veth peer name wire1 netns cloud")
    serve(vm, trunk(subport(100)))
    apply(vm)
    vm.ip(f"link add twin address {PARENT_MAC} type veth peer name wire2 netns cloud")
    serve(
        vm,
        trunk(subport(101)),
        trunk(subport(7), port_id="lost", mac="fa:16:3e:00:00:09"),
        trunk(subport(4094), port_id="second", mac=SECOND_MAC),
    )
    said = apply(vm, status=1)
    assert f"nic0 and twin share its MAC {PARENT_MAC}; name it with --parent parent=INTERFACE" in said
    assert "trunk on port lost left as it is: no NIC has its MAC" in said
    assert {vlan.id: vlan.up for vlan in vm.vlans().values()} == {100: True, 4094: True}

    apply(vm, "--parent", "parent=twin", status=1)
    assert {vlan.id for vlan in vm.vlans().values()} == {101, 4094}
    assert "twin.101" in vm.vlans()


def test_what_the_kernel_refuses_for_one_subport_spares_the_others(vm):
    # Below 1280 bytes an interface has no IPv6.
    serve(vm, trunk(subport(1), subport(2, mtu=1000, cidrs=["fd00::5/64"]), subport(3)))
    assert "doorstep-guest: ip address add fd00::5/64 dev nic0.2" in apply(vm, status=1)
    assert [vlan.cidrs for vlan in vm.vlans().values()] == [{"10.1.1.5/24"}, set(), {"10.1.3.5/24"}]


def test_watch_changes_nothing_on_a_bad_answer_and_recovers(vm):
    def has_said(words):
        vm.wait_until(lambda: words in vm.run("cat", "/run/watch.log").stdout, f"watch to say {words!r}")

    serve(vm, trunk(subport(100)))
    start = '/usr/bin/python3 -IS "$0" watch --url "$1" >/run/watch.log 2>&1 & echo $!'
    pid = vm.run("sh", "-c", start, TOOL, URL).stdout.strip()
    try:
        has_said("address add 10.1.100.5/24")
        before = vm.vlans()
        serve(vm, trunk(subport(200), subport(201, mac_address="not a MAC")))
        has_said("bad answer: mac_address is 'not a MAC'")
        vm.run("rm", DOCUMENT)
        has_said("HTTP 404")
        assert vm.vlans() == before
        serve(vm, trunk(subport(200)))
        has_said("In step with the cloud again")
        assert list(vm.vlans()) == ["nic0.200"]
    finally:
        vm.run("kill", pid)


def test_dhcp_takes_an_address_from_dnsmasq_and_no_route(vm):
    vm.run(
        "sh",
        "-ec",
        """ip -n cloud link add link wire0 name served up type vlan id 100
        ip -n cloud address add 10.1.100.1/24 dev served
        ip netns exec cloud dnsmasq --conf-file=/dev/null --port=0 --user=root --pid-file=/run/dnsmasq.pid \
            --leasefile-ro --dhcp-range=10.1.100.0,static --dhcp-host=fa:16:3e:01:00:64,10.1.100.77 \
            --dhcp-option=121,0.0.0.0/0,10.1.100.1,169.254.0.0/16,10.1.100.1""",
    )
    before = set(vm.run("ip", "route").stdout.splitlines())
    serve(vm, trunk(subport(100, cidrs=None), subport(200)))
    try:
        assert "nic0.200: no DHCP lease" in apply(vm, "--addresses", "dhcp", status=1)
    finally:
        vm.run("sh", "-c", "kill $(cat /run/dnsmasq.pid)")
    assert [vlan.cidrs for vlan in vm.vlans().values()] == [{"10.1.100.77/24"}, set()]
    (added,) = set(vm.run("ip", "route").stdout.splitlines()) - before
    assert added.startswith("10.1.100.0/24 dev nic0.100")
