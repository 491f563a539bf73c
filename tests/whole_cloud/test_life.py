"""One server's whole life, by the real commands. The steps run in order, and each builds on the last.

A neighbour on each hypervisor polls throughout. One shares the server's network. The other is of another project,
and has the server's address.
"""

import contextlib
import json

import pytest

from lab.upstream import Upstream
from lab.whole_cloud.cloud import IMAGE
from lab.whole_cloud.tenant import Tenant, User
from tests.whole_cloud import checks

ADDRESS = "10.0.0.5"
POLL = "/poll </dev/null >/dev/null 2>&1 &"


def polls(server):
    return [line.split(maxsplit=2) for line in server.ssh("cat /run/polls 2>/dev/null || true").stdout.splitlines()]


def step_in(meta_data):
    return meta_data.get("meta", {}).get("step")


class Life:
    def __init__(self, cloud):
        self.cloud, self.admin = cloud, User(cloud, cloud.keystone.admin)
        self.red, self.blue = Tenant(cloud, "red"), Tenant(cloud, "blue")
        self.port = self.port_at_the_address(self.red)
        self.stranger = self.blue.boot(
            "stranger", checks.user_data("blue", POLL), "--port", self.port_at_the_address(self.blue)["id"]
        )
        elsewhere = "--network", "private", "--hint", f"different_host={self.stranger.id}"
        self.sibling = self.red.boot("sibling", checks.user_data("red", POLL), *elsewhere)
        assert self.sibling.host != self.stranger.host
        self.server, self.word = None, "first"

    @staticmethod
    def port_at_the_address(tenant):
        return tenant.neutron.create("port", network_id=tenant.network["id"], fixed_ips=[{"ip_address": ADDRESS}])

    def assert_nobody_was_harmed(self):
        for neighbour in (self.sibling, self.stranger):
            so_far = len(polls(neighbour))
            self.cloud.wait_until(lambda n=neighbour, so_far=so_far: len(polls(n)) > so_far, "another poll")
            assert [poll for poll in polls(neighbour) if poll[0] != "own"] == []
        checks.assert_hosts_are_well(self.cloud)

    @contextlib.contextmanager
    def step(self, name, boots):
        """The server's properties name the step, so that data from before it would show."""
        server, boot = self.server, checks.boot_id(self.server)
        self.red.run("server", "set", "--property", f"step={name}", server.id)
        yield server
        server.wait_status("ACTIVE")
        server.wait_ssh()
        assert (checks.boot_id(server) != boot) == boots
        if boots:
            checks.assert_booted_from_metadata(server, self.word)
            assert step_in(json.loads(server.ssh("cat /run/meta_data.json").stdout)) == name
        # Nova itself keeps a server's data for a moment.
        self.cloud.wait_until(lambda: step_in(checks.assert_reads_own_data(server)) == name, "the step's name")
        checks.wait_served_only_by(self.cloud, self.port["id"], server.host)
        self.assert_nobody_was_harmed()

    def wait_for_nics(self, server, *ports):
        """Until the guest has just these, and its metadata lists just these."""
        macs = {port["mac_address"] for port in ports}

        def agree():
            links = json.loads(server.fetch("/openstack/latest/network_data.json"))["links"]
            present = server.ssh("cat /sys/class/net/eth*/address").stdout.split()
            return {link["ethernet_mac_address"] for link in links} == set(present) == macs

        self.cloud.wait_until(agree, f"the NICs of {server.name}")


@pytest.fixture(scope="module")
def life(cloud):
    return Life(cloud)


@pytest.fixture(scope="module")
def spare_port(life):
    return life.red.neutron.create("port", network_id=life.red.neutron.network("10.0.1.0/24")["id"])


def test_create(life):
    life.server = server = life.red.boot("one", checks.user_data(life.word), "--port", life.port["id"])
    checks.assert_booted_from_metadata(server, life.word)
    checks.assert_reads_own_data(server)
    life.assert_nobody_was_harmed()


def test_soft_reboot(life):
    with life.step("soft-reboot", boots=True) as server:
        life.red.run("server", "reboot", "--soft", server.name)
    # Nova would fall back to a hard one.
    assert any("soft rebooted successfully" in each.compute.output() for each in life.cloud.hypervisors)


def test_hard_reboot(life):
    with life.step("hard-reboot", boots=True) as server:
        life.red.run("server", "reboot", "--hard", server.name)


def test_rebuild_with_a_new_key_and_user_data(life):
    with life.step("rebuild", boots=True) as server:
        life.word, server.key, server.user_data = "second", life.red.add_key("new"), checks.user_data("second")
        new = "--key-name", "new", "--user-data", life.red.write("new.user-data", server.user_data)
        life.red.run("server", "rebuild", "--image", IMAGE, *new, server.name)
    assert "Permission denied" in server.ssh("true", key=life.red.key, check=False).stderr


def test_attach_an_interface(life, spare_port):
    with life.step("attach", boots=False) as server:
        life.red.run("server", "add", "port", server.name, spare_port["id"])
        life.wait_for_nics(server, life.port, spare_port)
        server.ssh("/dhcp eth1")
        checks.assert_reads_own_data(server, "eth1")


def test_detach_it(life, spare_port):
    with life.step("detach", boots=False) as server:
        life.red.run("server", "remove", "port", server.name, spare_port["id"])
        life.wait_for_nics(server, life.port)
        checks.wait_served_only_by(life.cloud, spare_port["id"], None)


def test_shelve_and_unshelve(life):
    with life.step("unshelve", boots=True) as server:
        life.red.run("server", "shelve", server.name)
        server.wait_status("SHELVED_OFFLOADED")
        checks.wait_served_only_by(life.cloud, life.port["id"], None)
        life.assert_nobody_was_harmed()
        life.red.run("server", "unshelve", server.name)


def test_resize_to_the_other_host(life):
    with life.step("resize", boots=True) as server:
        source = server.host
        life.red.run("server", "resize", "--flavor", "larger", server.name)
        server.wait_status("VERIFY_RESIZE")
        life.red.run("server", "resize", "confirm", server.name)
    assert server.host != source
    assert server.fetch("/latest/meta-data/instance-type") == "larger"


def test_a_trunk_is_made_of_its_port(life):
    for doorstep in life.cloud.doorsteps.values():
        doorstep.configure(subport_identity="parent")
    with life.step("trunk", boots=False) as server:
        network = life.red.neutron.network("192.168.7.0/24")
        subport = life.red.ask("port", "create", "--network", network["id"], "seven")
        vlan = "--subport", "port=seven,segmentation-type=vlan,segmentation-id=7"
        life.trunk = life.red.ask("network", "trunk", "create", "--parent-port", life.port["id"], *vlan, "trunk")
        life.subport = subport
        life.cloud.wait_until(lambda: subport["id"] in server.fetch("/doorstep/v1/trunks"), "the subport")
        server.ssh(f"ip link add link eth0 name vlan7 address {subport['mac_address']} type vlan id 7 && /dhcp vlan7")
        assert_trunk_works(life)
        # Debian 12's QEMU empties the NIC's VLAN filter in a live migration. A promiscuous NIC does not use it.
        server.ssh("ip link set eth0 promisc on")


def assert_trunk_works(life):
    (trunk,) = json.loads(life.server.fetch("/doorstep/v1/trunks"))["trunks"]
    details = trunk["trunk_details"]
    assert details["trunk_id"] == life.trunk["id"]
    assert [(each["port_id"], each["segmentation_id"]) for each in details["sub_ports"]] == [(life.subport["id"], 7)]
    checks.assert_reads_own_data(life.server, "vlan7")


def test_a_channel_is_offered_by_project_name_and_opened_by_a_member(life):
    backend = Upstream(life.cloud.lab)
    backend.script = lambda received: (200, {}, "".join(received.header("X-Who")).encode())
    create = "network", "channel", "create", "licence", "--protocol", "http", "--port", "8080", "--project", "red"
    create += "--backend", f"{backend.address}:{backend.port}", "--header", "X-Who={project_id}/{instance_id}"
    enable = "network", "channel", "enable", "licence", "--network", "private"
    reader = User(life.cloud, life.cloud.keystone.add_account("auditor", "red", ("reader",)))

    with life.step("channel", boots=False) as server:
        by_id = [life.red.project_id if word == "red" else word for word in create]
        assert "403" in life.red.run(*by_id, check=False).stderr
        assert life.admin.ask(*create)["projects"] == [life.red.project_id]
        assert [each["Name"] for each in reader.ask("network", "channel", "list")] == ["licence"]
        assert life.blue.ask("network", "channel", "list") == []
        assert "403" in reader.run(*enable, check=False).stderr
        assert "licence" in life.blue.run(*enable, check=False).stderr
        life.red.run(*enable)
        life.cloud.wait_until(lambda: "licence" in server.fetch("/doorstep/v1/channels"), "the channel")
        assert_channel_works(life)


def assert_channel_works(life):
    assert life.server.fetch(":8080/") == f"{life.red.project_id}/{life.server.id}"
    with pytest.raises(RuntimeError, match=r"curl: \(\d+\)"):
        life.stranger.fetch(":8080/")


@pytest.mark.parametrize("way", ["there", "back"])
def test_live_migration_keeps_the_trunk_and_the_channel(life, way):
    with life.step(f"migrate-{way}", boots=False) as server:
        poller = server.ssh(f"rm -f /run/polls; {POLL} echo $!").stdout.strip()
        checks.migrate(life.admin, server)
        assert_trunk_works(life)
        assert_channel_works(life)
        checks.wait_served_only_by(life.cloud, life.subport["id"], server.host)
        so_far = len(polls(server))
        life.cloud.wait_until(lambda: len(polls(server)) > so_far, "another poll")
        server.ssh(f"kill {poller}")
    print(summary(server), *(" ".join(poll) for poll in polls(server) if poll[0] != "own"), sep="\n")
    # A connection does not move with its guest, so the one request that is under way may be lost.
    assert [poll[0] for poll in polls(server) if poll[0] != "own"] in ([], ["failed"])


def test_delete(life):
    life.red.run("server", "delete", "--wait", life.server.name)
    for port in (life.port, life.subport):
        checks.wait_served_only_by(life.cloud, port["id"], None)
    life.assert_nobody_was_harmed()
    print(summary(life.sibling), summary(life.stranger), sep="\n")


def test_a_new_server_on_the_same_port_gets_its_own_data(life):
    life.red.run("floating", "ip", "delete", life.server.address)
    heir = life.red.boot("heir", checks.user_data("third"), "--port", life.port["id"])
    checks.assert_booted_from_metadata(heir, "third")
    checks.assert_reads_own_data(heir)
    life.assert_nobody_was_harmed()


def summary(server):
    made = polls(server)
    seconds = [float(poll[1]) for poll in made if poll[0] == "own"]
    return f"{server.name}: {len(seconds)} of {len(made)} polls answered, the slowest in {max(seconds):.1f} s"
