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
for pod in $(ip netns list | grep -o '^pod[0-9]*'); do ip netns del $pod; done
for master in br0 br1 bond0 red; do echo link del $master; done | ip -force -batch - 2>/dev/null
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
        modules = "modprobe 8021q; modprobe bonding max_bonds=0"
        machine.run("sh", "-ec", f"ip link set lo up; ip netns add cloud; {modules}; {server} >/dev/null 2>&1")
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


def add_peers(vm, *vlans, wire="wire0"):
    """Give each VLAN a peer in the cloud, at 10.1.<VLAN>.1."""
    lines = [f"link add link {wire} name {wire}.{vlan} up type vlan id {vlan}" for vlan in vlans]
    lines += [f"address add 10.1.{vlan}.1/24 dev {wire}.{vlan}" for vlan in vlans]
    vm.run("ip", "-n", "cloud", "-batch", "-", input="\n".join([f"link set {wire} up", *lines, ""]))


def reached(vm, *vlans, namespace=None):
    """Return the VLANs whose peers answer, with nothing remembered from earlier pings."""
    script = "ip neigh flush all; for v; do busybox ping -c1 -W3 10.1.$v.1 >/dev/null && echo $v; done; true"
    inside = ("ip", "netns", "exec", namespace) if namespace else ()
    return [int(word) for word in vm.run(*inside, "sh", "-c", script, "sh", *vlans).stdout.split()]


def mac(vlan):
    return subport(vlan)["mac_address"]


def owners_vlan(parent, vlan, name=None, holder=None):
    """Return the `ip` commands for a VLAN with the subport's MAC, and for its address on `holder`."""
    name = name or f"{parent}.{vlan}"
    return (
        f"link add link {parent} name {name} address {mac(vlan)} mtu 1400 up type vlan id {vlan}",
        f"address add 10.1.{vlan}.5/24 dev {holder or name}",
    )


def settle(vm, *options):
    """Apply twice, check that the second run changes nothing, and return what the first said."""
    said, again = apply(vm, *options), apply(vm, *options)
    assert [line for line in again.splitlines() if not line.startswith("doorstep-guest: ")] == ["Nothing to change."]
    return said


def test_vlans_go_on_the_bond_of_two_trunks_and_survive_a_failover(vm):
    vm.ip(f"link add nic1 address {SECOND_MAC} mtu 1450 type veth peer name wire1 netns cloud")
    add_peers(vm, 10, 11)
    add_peers(vm, 11, wire="wire1")
    vm.ip(
        "link add bond0 mtu 1450 type bond mode active-backup",
        "address flush dev nic0",
        "link set nic0 down",
        "link set nic0 master bond0",
        "link set nic1 master bond0",
        "link set bond0 up",
        *owners_vlan("bond0", 10),
        # This is the rival that a tool which ignored the bond would have made.
        f"link add link nic0 name nic0.10 address {mac(10)} up type vlan id 10",
        "link set nic0.10 alias doorstep-guest:1:parent",
    )
    assert reached(vm, 10) == []
    twin = subport(11, port_id="twin")
    serve(vm, trunk(twin, port_id="other", mac=SECOND_MAC), trunk(subport(10), subport(11)))
    said = settle(vm)
    assert "subport sub10 (VLAN 10) adopts bond0.10" in said
    assert "subport twin (VLAN 11) left alone: it shares bond0.11 with subport sub11" in said
    assert set(vm.vlans()) == {"bond0.10", "bond0.11"}
    assert reached(vm, 10, 11) == [10, 11]

    vm.run("ip", "-n", "cloud", "link", "del", "wire0.11")
    vm.ip("link set bond0 type bond active_slave nic1")
    assert reached(vm, 11) == [11]


def test_vlans_go_on_a_bridge_over_a_bond_and_spare_what_is_behind_it(vm):
    add_peers(vm, 10, 11, 12, 13)
    vm.ip(
        "link add bond0 mtu 1450 type bond mode active-backup",
        "link add br0 address 02:00:00:00:00:99 up type bridge",
        "address flush dev nic0",
        "link set nic0 down",
        "link set nic0 master bond0",
        "link set bond0 master br0 up",
        *owners_vlan("br0", 10, name="vlan10"),
    )
    # The tool does not look into a user namespace, so this one stands for a nested VM.
    nested = f"""unshare --user --map-root-user --net sleep 600 >/dev/null 2>&1 &
        until [ "$(cat /proc/$!/comm)" = sleep ]; do :; done
        ip link add tap0 master br0 up type veth peer name eth0 netns $!
        nsenter -t $! -n ip -batch - <<END\nlink set eth0 up\n{chr(10).join(owners_vlan("eth0", 12))}\nEND
        echo $!"""
    pid = vm.run("sh", "-ec", nested).stdout.strip()
    try:
        nested_ping = "nsenter", "-t", pid, "-n", "busybox", "ping", "-c1", "-W3", "10.1.12.1"
        vm.wait_until(lambda: vm.succeeds(*nested_ping), "the nested guest to reach its peer")
        serve(vm, trunk(subport(10), subport(11), subport(12), subport(13, mac_address=PARENT_MAC)))
        assert "(VLAN 12) left alone: its MAC is in use behind tap0" in settle(vm)
        assert set(vm.vlans()) == {"vlan10", "br0.11", "br0.13"}
        assert reached(vm, 10, 11, 13) == [10, 11, 13]
        assert vm.succeeds(*nested_ping)
    finally:
        vm.run("kill", pid)


def test_a_vlan_that_the_owner_built_on_keeps_working(vm):
    add_peers(vm, 10, 11, 12, 13, 14)
    serve(vm, trunk(subport(11)))
    apply(vm)
    vm.ip(
        f"link add br0 address {mac(10)} up type bridge",
        *owners_vlan("nic0", 10, holder="br0"),
        "link set nic0.10 master br0",
        # The owner puts the tool's own VLAN in a bridge, and leaves the tool's address on it.
        "link add br1 up type bridge",
        "link set nic0.11 master br1",
        "address add 10.1.11.5/24 dev br1",
        "link add link nic0 name nic0.12 up type vlan id 12",
        f"link add link nic0.12 name above address {mac(12)} up type macvlan",
        "address add 10.1.12.5/24 dev above",
        f"link add link nic0 name below address {mac(13)} up type macvlan",
        *owners_vlan("below", 13),
        "link add red up type vrf table 10",
        "link add link nic0 name nic0.14 master red type vlan id 14",
    )
    serve(vm, trunk(*map(subport, range(10, 15))))
    said = settle(vm)
    for words in ("nic0.10 is a member of br0", "above is built on nic0.12", "below.13 is built on below"):
        assert f"left alone: {words}" in said
    assert {name: vlan.cidrs for name, vlan in vm.vlans().items()} == {
        "nic0.10": set(),
        "nic0.11": set(),
        "nic0.12": set(),
        "below.13": {"10.1.13.5/24"},
        "nic0.14": {"10.1.14.5/24"},
    }
    assert reached(vm, 10, 11, 12, 13) == [10, 11, 12, 13]
    assert vm.succeeds("busybox", "ping", "-c1", "-W3", "-I", "nic0.14", "10.1.14.1")


def test_a_filtering_bridge_keeps_its_vlans_and_every_subport_works(vm):
    add_peers(vm, 1, 10, 11, 12, 13)
    vm.ip(
        "netns add pod",
        "link add br0 up type bridge vlan_filtering 1",
        "address flush dev nic0",
        "link set nic0 master br0",
        "link add link br0 name native up type vlan id 1",
        "link add tap0 master br0 up type veth peer name eth0 netns pod",
    )
    table = ["dev nic0 vid 10-12", "dev br0 vid 10 self", "dev br0 vid 1 self", "dev tap0 vid 12 pvid untagged"]
    vm.run("bridge", "-batch", "-", input="".join(f"vlan add {line}\n" for line in table))
    vm.run("ip", "-n", "pod", "-batch", "-", input="link set eth0 up\naddress add 10.1.12.5/24 dev eth0\n")
    before = vm.run("bridge", "vlan", "show").stdout, vm.vlans()["native"]
    serve(vm, trunk(*map(subport, (1, 10, 11, 12, 13))))
    assert "(VLAN 12) left alone: br0 passes that VLAN to tap0" in settle(vm)
    vlans = vm.vlans()
    assert set(vlans) == {"native", "nic0.1", "br0.10", "nic0.11", "nic0.13"}
    assert (vm.run("bridge", "vlan", "show").stdout, vlans["native"]) == before
    assert reached(vm, 1, 10, 11, 13) == [1, 10, 11, 13]
    assert reached(vm, 12, namespace="pod") == [12]


def test_subports_of_pods_are_no_error_and_can_be_left_out(vm):
    def give_to_pod(vlan):
        vm.ip(f"link add link nic0 name eth{vlan} netns pod address {mac(vlan)} type vlan id {vlan}")
        lines = f"link set eth{vlan} up\naddress add 10.1.{vlan}.5/24 dev eth{vlan}\n"
        vm.run("ip", "-n", "pod", "-batch", "-", input=lines)

    add_peers(vm, 10, 11, 12)
    vm.ip("netns add pod")
    give_to_pod(10)
    # The tool cannot find this namespace, which has neither a process nor a name in the usual folder.
    hide = "touch /run/hidden; unshare --net=/run/hidden ip link set lo up"
    vm.run("sh", "-ec", f"{hide}; ip link add link nic0 name eth0 netns /run/hidden type vlan id 13")
    serve(vm, trunk(subport(10), subport(11, network_id="pods"), subport(12), subport(13)))
    said = settle(vm)
    assert "(VLAN 10) left alone: it is served by eth10 in another network namespace" in said
    assert "nic0.13 not made: that VLAN is in another network namespace" in said
    assert set(vm.vlans()) == {"nic0.11", "nic0.12"}

    assert "(VLAN 11) left alone: --exclude names it" in apply(vm, "--exclude", "pods")
    give_to_pod(11)
    assert reached(vm, 10, 11, namespace="pod") == [10, 11]
    assert reached(vm, 12) == [12]


def test_a_container_is_found_by_its_process_but_a_user_cannot_pose_as_one(vm):
    start = """unshare --net "$@" sleep 600 >/dev/null 2>&1 &
        until [ "$(cat /proc/$!/comm)" = sleep ]; do :; done
        nsenter -t $! -n ip link add eth0 address "$0" type bridge; echo $!"""
    pids = [vm.run("sh", "-ec", start, *words).stdout.strip() for words in ([mac(10)], [mac(11), "--map-root-user"])]
    serve(vm, trunk(subport(10), subport(11)))
    try:
        assert "(VLAN 10) left alone: its MAC is in use on eth0 in another network namespace" in apply(vm)
    finally:
        vm.run("kill", *pids)
    assert set(vm.vlans()) == {"nic0.11"}


def test_a_nic_in_open_vswitch_or_under_a_passthru_macvlan_gets_no_vlan(vm):
    vm.ip(f"link add nic1 address {SECOND_MAC} type veth peer name wire1 netns cloud")
    vm.ip("link add link nic1 name nested type macvlan mode passthru")
    vm.run("sh", "-ec", "modprobe openvswitch; ovs-dpctl add-dp switch nic0")
    serve(vm, trunk(subport(10)), trunk(subport(11), port_id="second", mac=SECOND_MAC))
    try:
        said = apply(vm, status=1)
    finally:
        vm.run("ovs-dpctl", "del-dp", "switch")
    assert "switch takes the frames of nic0" in said and "nested takes the frames of nic1" in said
    assert vm.vlans() == {}
