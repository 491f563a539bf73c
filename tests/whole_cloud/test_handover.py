"""How soon real Nova and Neutron can pass an address from one VM to another on the same hypervisor.

The clock starts when the old interface leaves the local OVSDB, or when Neutron has deleted its port if that comes
first. A subport has no interface, so there it starts with the old VM's last frame through br-int. For a subport it
stops with the successor's first frame through br-int. For a NIC it stops when the switch numbers the new interface,
which is a lower bound that leaves out the guest's slowness.
"""

import base64
import itertools
import json
import os
import statistics
import time

import pytest

from doorstep.common.contracts.lease import LEASE_SECONDS
from doorstep.common.model.addresses import METADATA_V4
from lab.system import wait_until
from lab.traffic import META_DATA
from lab.whole_cloud.tenant import METADATA, Server, Tenant
from lab.whole_cloud.watches import InterfaceWatch, PingWatch, PortWatch
from tests.whole_cloud import checks

ROUNDS, BOOTS = 3, 2
PING_SECONDS = 0.01
# The size of a ping says which VM sent it.
OLD, NEW = 56, 64
PATIENCE = 120
DELETERS = {"member": "detach, delete", "admin": "admin deletes"}
# A subport keeps its port, project and network as it moves, so by default its successor rightly has the same identity.
SAME_IDENTITY = "subport to subport"


def soon(condition, what):
    return wait_until(condition, what, PATIENCE, interval=0.01)


def address_of(port):
    return port["mac_address"], port["fixed_ips"][0]["ip_address"]


class Scene:
    """Red's server `old` gives addresses up, to red's `sibling` or to blue's `stranger`. Each has a trunk.

    Blue owns the network and shares it with red, since only a network's owner may choose a port's MAC.
    """

    def __init__(self, cloud):
        self.cloud, self.seconds = cloud, {}
        here, elsewhere = cloud.hypervisors
        self.host = here.host
        disable = {"host": elsewhere.name, "binary": "nova-compute"}
        cloud.control.nova.call(cloud.keystone.admin_token, "PUT", "/v2.1/os-services/disable", disable)
        self.red, self.blue = Tenant(cloud, "red"), Tenant(cloud, "blue")
        self.network = self.blue.neutron.network("10.0.9.0/24")
        share = {"object_type": "network", "object_id": self.network["id"], "action": "access_as_shared"}
        self.blue.neutron.call(
            "POST", "rbac-policies", {"rbac_policy": {**share, "target_tenant": self.red.project_id}}
        )
        self.trunks, self._vlans = {}, itertools.count(100)
        self.old, self.sibling = self._boot(self.red, "old"), self._boot(self.red, "sibling")
        self.stranger = self._boot(self.blue, "stranger")

        # This idle NIC keeps the network on the hypervisor between rounds, as a neighbour would.
        anchor = self.new_port(self.blue)
        self.attach(self.stranger, anchor)
        checks.wait_served_only_by(cloud, anchor["id"], self.host.name)
        (self.metadata_port,) = self.blue.neutron.list(
            "port", network_id=self.network["id"], device_owner="network:distributed"
        )
        self.interfaces, self.pings = InterfaceWatch(self.host), PingWatch(self.host, self.metadata_port["id"])
        self.ports = PortWatch(cloud.neutron)

    def _boot(self, tenant, name):
        # A port that Nova made would go with its server.
        port = tenant.neutron.create("port", network_id=tenant.network["id"])
        server = tenant.boot(name, checks.user_data(name), "--port", port["id"])
        assert server.host == self.host.name
        self.trunks[server] = tenant.neutron.create("trunk", port_id=server.port["id"])
        return server

    def nova(self, tenant, method, path, body=None):
        return self.cloud.control.nova.call(tenant.token, method, f"/v2.1/servers{path}", body)

    def new_port(self, tenant, **fields):
        return tenant.neutron.create("port", network_id=self.network["id"], **fields)

    def attach(self, server, port):
        body = {"interfaceAttachment": {"port_id": port["id"]}}
        return self.nova(server.tenant, "POST", f"/{server.id}/os-interface", body)

    def detach(self, server, port):
        """Return once the port is free, with the moment at which the interface left."""
        self.nova(server.tenant, "DELETE", f"/{server.id}/os-interface/{port['id']}")
        self.wait_free(port)
        return self.left(server, port)

    def wait_free(self, port):
        soon(lambda: self.ports.is_free(port["id"]), "Nova to free the port")

    def change_trunk(self, server, action, port, **fields):
        path = f"trunks/{self.trunks[server]['id']}/{action}_subports"
        return server.tenant.neutron.call("PUT", path, {"sub_ports": [{"port_id": port["id"], **fields}]})

    def recreate(self, port, deleter):
        """Take a port from the old server. Return blue's port with the same addresses, and when the old one went."""
        if deleter == "admin":
            # Neutron deletes the port at once, and only then tells Nova to unplug it.
            self.cloud.neutron.admin.delete("port", port["id"])
            gone = time.monotonic()
        else:
            # Neutron's policy lets a member delete a port only once Nova has freed it.
            gone = self.detach(self.old, port)
            self.red.neutron.delete("port", port["id"])
        mac, address = address_of(port)
        return self.new_port(self.blue, mac_address=mac, fixed_ips=[{"ip_address": address}]), gone

    def left(self, server, port):
        return soon(lambda: self.interfaces.left.get((port["id"], server.id)), "the old interface to leave")

    def plugged(self, server, port):
        return soon(lambda: self.interfaces.plugged.get((port["id"], server.id)), "the new interface")

    def served_nic(self):
        port = self.new_port(self.red)
        self.attach(self.old, port)
        self.assert_nic_reads_own_data(self.old, port)
        return port

    def assert_nic_reads_own_data(self, server, port):
        find = f"grep -l {port['mac_address']} /sys/class/net/eth*/address | cut -d / -f 5"
        device = self.cloud.wait_until(lambda: server.ssh(find).stdout.strip(), "the guest to see its NIC")
        server.ssh(self.raising(device, port))
        ask = f"curl -fsS --connect-timeout 2 --interface {device} {METADATA}{META_DATA}"
        document = json.loads(wait_until(lambda: server.ssh(ask, check=False).stdout, "an answer", PATIENCE))
        assert (document["uuid"], document["project_id"]) == (server.id, server.tenant.project_id)

    def raising(self, device, port):
        """The guest's commands. With them it waits for neither DHCP nor ARP."""
        return (
            f"ip link set {device} up && ip address add {address_of(port)[1]}/32 dev {device} && "
            f"ip neighbour add {METADATA_V4} lladdr {self.metadata_port['mac_address']} dev {device}"
        )

    def vlan(self, server, port, size):
        return Vlan(self, server, port, next(self._vlans), size)

    def note(self, way, seconds):
        self.seconds.setdefault(way, []).append(seconds)

    def table(self):
        lines = [f"{'Way':58}{'Minimum':>8}{'Median':>8}  Each round, in seconds"]
        for way, rounds in self.seconds.items():
            each = " ".join(f"{seconds:.2f}" for seconds in rounds)
            lines.append(f"{way:58}{min(rounds):8.2f}{statistics.median(rounds):8.2f}  {each}")
        return "\n".join([*lines, "Load average: {:.1f} {:.1f} {:.1f}".format(*os.getloadavg())])


class Vlan:
    """A guest's VLAN device with a port's address. It pings and asks from the start, before it is a subport."""

    def __init__(self, scene, server, port, number, size):
        self._scene, self._server, self._number = scene, server, number
        self._sender = *address_of(port), size
        self._device = device = f"vlan{number}"
        # Requests are too sparse to time a handover, so pings do that.
        ping = f"ping -q -w {PATIENCE} -i {PING_SECONDS} -s {size} -I {device} {METADATA_V4}"
        # One curl makes every request, since starting programs under emulation would slow the cloud.
        ask = "curl -s -o /dev/null -w '%{stderr}%{http_code}\\n' --rate 4/s --connect-timeout 0.25"
        ask += f" --interface {device} '{METADATA}{META_DATA}?[1-{4 * PATIENCE}]'"
        self._jobs = server.ssh(
            f"ip link add link eth0 name {device} address {port['mac_address']} type vlan id {number} && "
            f"{scene.raising(device, port)} && : >/run/{device} || exit; "
            f"{ping} &>/dev/null & echo $!; "
            f"{ask} &>>/run/{device} & echo $!"
        ).stdout.split()
        scene.cloud.wait_until(self._statuses, "the guest to start asking")

    def _statuses(self):
        """An attempt with no answer shows as 000."""
        return set(self._server.ssh(f"cat /run/{self._device}").stdout.split())

    def join(self, port):
        segmentation = {"segmentation_type": "vlan", "segmentation_id": self._number}
        self._scene.change_trunk(self._server, "add", port, **segmentation)

    def first_heard(self):
        return soon(lambda: self._scene.pings.first.get(self._sender), "a frame from the subport")

    def last_heard(self):
        return self._scene.pings.last[self._sender]

    def assert_gets_no_data(self):
        self._scene.cloud.wait_until(lambda: "404" in self._statuses(), "a subport's 404")
        assert self._statuses() <= {"000", "404", "503"}

    def remove(self):
        self._server.ssh(f"kill {' '.join(self._jobs)}; ip link delete {self._device}")
        # Neutron takes longer over a trunk with more subports, which would flatter the later rounds.
        for port in self._server.tenant.neutron.show("trunk", self._scene.trunks[self._server]["id"])["sub_ports"]:
            self._scene.change_trunk(self._server, "remove", {"id": port["port_id"]})


@pytest.fixture(scope="module")
def scene(cloud):
    return Scene(cloud)


def test_a_detached_port_is_hot_plugged(scene):
    for _ in range(ROUNDS):
        port = scene.served_nic()
        start = scene.detach(scene.old, port)
        scene.attach(scene.sibling, port)
        scene.note("detach, hot-plug: same project", scene.plugged(scene.sibling, port) - start)
        scene.assert_nic_reads_own_data(scene.sibling, port)
        scene.detach(scene.sibling, port)


@pytest.mark.parametrize("deleter", DELETERS)
def test_a_deleted_port_is_made_again_and_hot_plugged(scene, deleter):
    """Nova attaches no port of another project, so the address needs a new port."""
    for _ in range(ROUNDS):
        port = scene.served_nic()
        twin, gone = scene.recreate(port, deleter)
        scene.attach(scene.stranger, twin)
        seconds = scene.plugged(scene.stranger, twin) - min(gone, scene.left(scene.old, port))
        scene.note(f"{DELETERS[deleter]}, re-create, hot-plug: other project", seconds)
        scene.assert_nic_reads_own_data(scene.stranger, twin)
        scene.detach(scene.stranger, twin)


def successor_in(scene, project):
    """A network's owner may put another project's port on its trunk, with no further call."""
    return {"same": scene.sibling, "other": scene.stranger}[project]


@pytest.mark.parametrize("project", ["same", "other"])
def test_a_detached_port_becomes_a_subport(scene, project):
    for _ in range(ROUNDS):
        port = scene.served_nic()
        new = scene.vlan(successor_in(scene, project), port, NEW)
        start = scene.detach(scene.old, port)
        new.join(port)
        scene.note(f"detach, add as subport: {project} project", new.first_heard() - start)
        new.assert_gets_no_data()
        new.remove()


@pytest.mark.parametrize("deleter", DELETERS)
def test_a_deleted_port_is_made_again_as_a_subport(scene, deleter):
    for _ in range(ROUNDS):
        port = scene.served_nic()
        new = scene.vlan(scene.stranger, port, NEW)
        twin, gone = scene.recreate(port, deleter)
        new.join(twin)
        seconds = new.first_heard() - min(gone, scene.left(scene.old, port))
        scene.note(f"{DELETERS[deleter]}, re-create, add as subport: other project", seconds)
        new.assert_gets_no_data()
        new.remove()


@pytest.mark.parametrize("project", ["same", "other"])
def test_a_subport_passes_to_another_trunk(scene, project):
    for _ in range(ROUNDS):
        port = scene.new_port(scene.red)
        old = scene.vlan(scene.old, port, OLD)
        old.join(port)
        old.assert_gets_no_data()
        new = scene.vlan(successor_in(scene, project), port, NEW)
        scene.change_trunk(scene.old, "remove", port)
        new.join(port)
        new.assert_gets_no_data()
        scene.note(f"subport to subport: {project} project", new.first_heard() - old.last_heard())
        old.remove()
        new.remove()


def test_a_new_server_boots_on_a_deleted_one_s_port(scene):
    red, old, port = scene.red, scene.old, scene.old.port
    # A plain port leaves Neutron the least to do.
    red.neutron.delete("trunk", scene.trunks.pop(old)["id"])
    for number in range(BOOTS):
        name = f"heir{number}"
        user_data = checks.user_data(name)
        fields = {"name": name, "imageRef": scene.cloud.image_id, "flavorRef": "small"}
        fields |= {"networks": [{"port": port["id"]}], "key_name": red.key.private.name}
        fields |= {"user_data": base64.b64encode(user_data.encode()).decode()}
        scene.nova(red, "DELETE", f"/{old.id}")
        scene.wait_free(port)
        created = scene.nova(red, "POST", "", {"server": fields})
        heir = Server(red, created["server"]["id"], name, user_data)
        scene.note("delete server, boot another: same project", scene.plugged(heir, port) - scene.left(old, port))
        heir.address = old.address
        heir.wait_status("ACTIVE")
        heir.wait_ssh()
        checks.assert_booted_from_metadata(heir, name)
        checks.assert_reads_own_data(heir)
        old = heir


def test_no_address_passes_to_another_identity_within_the_lease(scene):
    print(scene.table())
    shortest = min(min(rounds) for way, rounds in scene.seconds.items() if not way.startswith(SAME_IDENTITY))
    assert shortest > LEASE_SECONDS
