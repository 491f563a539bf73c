"""Guests on ports that real Neutron made, asking real Nova through Doorstep, on both drivers."""

import gzip
import json
import os

from lab.openstack.venvs import NEUTRON
from tests.openstack.cloud import eventually

UNCHANGING = (
    "/",
    "/openstack",
    "/openstack/latest/user_data",
    "/openstack/latest/network_data.json",
    "/openstack/latest/vendor_data.json",
    "/openstack/latest/missing",
    "/latest/user-data",
    "/latest/meta-data/",
    "/latest/meta-data/local-ipv4",
    "/latest/meta-data/security-groups",
    "/latest/meta-data/public-keys/0/openssh-key",
)


def test_guests_with_one_address_each_get_what_nova_holds_for_them(cloud):
    vms = {}
    for user_data in (gzip.compress(b"#cloud-config\n" * 100), b"\xff\xfe\x00" + os.urandom(40_000)):
        tenant = cloud.neutron.client()
        addresses = [{"ip_address": "10.0.0.5"}, {"ip_address": "fd00::5"}]
        network = tenant.network("10.0.0.0/24", "fd00::/64")
        port = tenant.create("port", network_id=network["id"], fixed_ips=addresses)
        data = {"user_data": user_data, "keys": {"key": "ssh-ed25519 AAAA"}, "metadata": {"role": "Größe"}}
        vms[user_data] = cloud.boot(tenant, port=port, **data)

    for user_data, vm in vms.items():
        for family in (4, 6):
            assert vm.guest.request("/openstack/latest/user_data", family=family).body == user_data
            assert vm.identity(family=family) == vm.instance.id

    for path in UNCHANGING:
        ours, novas = vm.guest.request(path), cloud.nova.request(vm.instance, path, address="10.0.0.5")
        assert (path, ours.status, ours.body) == (path, novas.status, novas.body)
        assert ours.headers["Content-Type"] == novas.headers["Content-Type"]
    path = "/openstack/latest/meta_data.json"
    seedless = {"random_seed": None}
    assert vm.document(path) | seedless == json.loads(cloud.nova.request(vm.instance, path).body) | seedless


def test_a_guest_on_an_ipv6_only_network_posts_its_password(cloud):
    tenant = cloud.neutron.client()
    vm = cloud.boot(tenant, tenant.network("fd00:1::/64"))
    path = "/openstack/latest/password"
    assert vm.guest.request(path, "POST", b"c2VjcmV0", family=6).status == 200
    assert cloud.nova.request(vm.instance, path).body == b"c2VjcmV0"
    assert vm.guest.request(path, "POST", b"b3RoZXI=", family=6).status == 409


def test_a_port_that_names_another_projects_instance_gets_404(cloud):
    victim = cloud.nova.add_instance(user_data=b"private")
    forger = cloud.neutron.client()
    vm = cloud.boot(forger, forger.network("10.0.0.0/24"), instance=victim)
    forged = {"X-Tenant-ID": victim.project_id, "X-Metadata-Provider": "any"}
    assert vm.guest.request("/openstack/latest/user_data", headers=forged).status == 404
    assert cloud.nova.request(victim, "/openstack/latest/user_data").body == b"private"


def test_a_guest_is_told_of_its_trunk(cloud):
    tenant = cloud.neutron.client()
    parent = tenant.create("port", network_id=tenant.network("10.0.0.0/24")["id"])
    network = tenant.network("10.0.1.0/24", mtu=1400)
    ports = {vlan: tenant.create("port", network_id=network["id"]) for vlan in (100, 200)}
    subports = {
        vlan: {"port_id": port["id"], "segmentation_type": "vlan", "segmentation_id": vlan}
        for vlan, port in ports.items()
    }
    trunk = tenant.create("trunk", port_id=parent["id"], sub_ports=[subports[100]])
    vm = cloud.boot(tenant, port=parent)

    def expected(*vlans):
        # An older Neutron does not tell OVN's Southbound database a network's MTU.
        shared = {"network_id": network["id"], "mtu": None if cloud.ovn and NEUTRON.name == "neutron26" else 1400}
        listed = [
            subports[n] | shared | {"mac_address": ports[n]["mac_address"], "cidrs": tenant.cidrs(ports[n])}
            for n in vlans
        ]
        details = {"trunk_id": trunk["id"], "sub_ports": listed}
        return [{"mac_address": parent["mac_address"], "port_id": parent["id"], "trunk_details": details}]

    def told():
        return vm.document("/doorstep/v1/trunks")["trunks"]

    assert told() == expected(100)
    meta = vm.document("/openstack/latest/meta_data.json")["meta"]
    assert [json.loads(meta[f"trunk_details::{parent['mac_address']}"])] == expected(100)

    cloud.neutron.wait_active(trunk, "trunk")
    tenant.call("PUT", f"trunks/{trunk['id']}/add_subports", {"sub_ports": [subports[200]]})
    eventually(told, expected(100, 200))
    cloud.doorstep.wait_ready(ports[200]["id"])
    tenant.call("PUT", f"trunks/{trunk['id']}/remove_subports", {"sub_ports": [subports[100]]})
    eventually(told, expected(200))


def test_doorstep_is_listed_as_a_live_agent_on_ovn(ovn_cloud):
    neutron, host = ovn_cloud.neutron, ovn_cloud.doorstep.host

    def listed():
        agents = neutron.openstack(neutron.admin, "network", "agent", "list", "--host", host.name, "-f", "json")
        return [agent["Alive"] for agent in json.loads(agents.stdout) if "Controller" not in agent["Agent Type"]]

    eventually(listed, [True])
