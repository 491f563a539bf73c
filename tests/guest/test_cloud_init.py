"""Guests' own metadata clients, through Doorstep, against real Nova and against metadata_dir."""

import gzip
import json

import pytest

from doorstep.hypervisor.haproxy_master import Master
from doorstep.hypervisor.state import StateDirectory
from lab.guards import EVERY_GUARD
from lab.guest import METADATA
from lab.system import wait_until
from lab.vm import cloud_init
from tests.guest.cloud import KEY

USER_DATA = gzip.compress(b"#cloud-config\npackages: [nginx]\n")


@pytest.fixture(scope="module", params=["nova", "metadata_dir"])
def server(cloud, request):
    port = cloud.port(cloud.tenant.network("10.0.0.0/24", "fd00:a::/64"))
    return cloud.server(port, request.param, user_data=USER_DATA, metadata={"role": "web"})


def test_the_openstack_datasource(server):
    found = cloud_init.crawl(server.guest, "OpenStack")
    assert (found.instance_id, found.hostname, found.public_keys) == (server.id, "web1", [KEY])
    assert (found.user_data, found.metadata["meta"]) == (USER_DATA, {"role": "web"})
    assert found.ec2_metadata["local-ipv4"] == server.guest.address
    assert found.warnings == []


@pytest.mark.parametrize("policy", [{}, EVERY_GUARD], ids=["ordinary", "every guard"])
def test_only_a_guarded_boot_touches_the_responder(cloud, policy):
    port = cloud.port(cloud.tenant.network("10.0.0.0/24"), metadata_policy=policy)
    guest = cloud.server(port, user_data=USER_DATA).guest
    haproxy = Master(StateDirectory(cloud.agents["nova"].state_path), timeout=30)

    def sent_to(*servers):
        return sum(int(row["stot"]) for row in haproxy.statistics() if row["svname"] in servers)

    to_python, to_nova = sent_to("responder", "hold"), sent_to("nova0")
    found = cloud_init.crawl(guest, "OpenStack")
    assert (found.user_data, found.warnings) == (USER_DATA, [])
    assert sent_to("nova0") > to_nova + 20
    assert (sent_to("responder", "hold") > to_python) == bool(policy)


def test_the_ec2_datasource(server):
    found = cloud_init.crawl(server.guest, "Ec2")
    assert found.instance_id.startswith("i-")
    assert (found.hostname, found.public_keys, found.user_data) == ("web1", [KEY], USER_DATA)
    assert found.metadata["local-ipv4"] == server.guest.address
    assert found.warnings == []


def test_the_requests_of_cirros(server):
    def get(path):
        url = f"http://{METADATA[4]}/2009-04-04/{path}"
        return server.guest.run("curl", "--fail", "--silent", "--max-time", 10, url, text=False).stdout

    def item(name):
        return get(f"meta-data/{name}").decode()

    assert item("instance-id").startswith("i-")
    numbers = [line.partition("=")[0] for line in item("public-keys").splitlines()]
    assert [item(f"public-keys/{number}/openssh-key") for number in numbers] == [KEY]
    assert (item("ami-launch-index"), item("public-ipv4")) == ("0", "")
    assert item("local-ipv4") == server.guest.address
    assert item("instance-type")
    assert item("hostname").split(".")[0] == item("local-hostname").split(".")[0] == "web1"
    assert get("user-data") == USER_DATA
    assert all(item(f"block-device-mapping/{name}") for name in item("block-device-mapping").split())
    assert "availability-zone" in item("placement/")


def test_the_converter_accepts_the_merged_network_data(cloud):
    parent = cloud.port(cloud.tenant.network("10.0.0.0/24"))
    trunk = cloud.trunk(parent)
    subports = {
        100: cloud.port(cloud.tenant.network("10.1.0.0/24", "fd00:1::/64")),
        200: cloud.port(cloud.tenant.network("10.2.0.0/24"), mac_address=parent["mac_address"]),
        4094: cloud.port(cloud.tenant.network()),
    }
    for vlan, port in subports.items():
        cloud.add_subport(trunk, port, vlan)
    guest = cloud.server(parent, metadata={"doorstep:trunk_links": "true"}).guest

    def served_subports():
        trunks = json.loads(guest.request("/doorstep/v1/trunks").body)["trunks"]
        return [subport for entry in trunks for subport in entry["trunk_details"]["sub_ports"]]

    wait_until(lambda: len(served_subports()) == 3, "the subports to reach the host")
    found = cloud_init.crawl(guest)
    details = json.loads(found.metadata["meta"][f"trunk_details::{guest.mac}"])
    assert details["trunk_details"]["sub_ports"] == served_subports()

    converted = cloud_init.convert(found.network_data, {guest.mac: "ens3"})
    nic, *vlans = converted["config"]
    assert (nic["name"], nic["subnets"]) == ("ens3", [{"type": "dhcp4"}])
    assert {
        vlan["name"]: (vlan["type"], vlan["vlan_link"], {subnet["address"] for subnet in vlan["subnets"]})
        for vlan in vlans
    } == {
        f"ens3.{vlan}": ("vlan", "ens3", {fixed["ip_address"] for fixed in port["fixed_ips"]})
        for vlan, port in subports.items()
    }
    for vlan, port in subports.items():
        assert f"ens3.{vlan}:" in converted["netplan"] and f"iface ens3.{vlan} " in converted["eni"]
        assert all(cidr in converted["netplan"] for cidr in cloud.tenant.cidrs(port))
