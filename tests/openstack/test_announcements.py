"""What OVN's DHCP announces, as its Northbound rows have it."""

import re

import pytest

from tests.openstack.cloud import CHANNEL, OPEN, eventually

OURS = "169.254.169.254"


@pytest.fixture
def cloud(ovn_cloud):
    return ovn_cloud


def offered(cloud, key, value):
    """Return the resolvers and the time servers of a subnet's or a port's row."""
    rows = cloud.ovn.nbctl("--columns=options,external_ids", "find", "DHCP_Options", f'external_ids:{key}="{value}"')
    [row] = [each for each in rows.split("\n\n") if ("port_id" in each) == (key == "port_id")]
    found = (re.search(rf'{option}="([^"]*)"', row) for option in ("dns_server", "ntp_server"))
    return tuple(re.findall(r"[0-9.]+", each[1]) if each else [] for each in found)


def test_it_comes_and_goes_with_the_channel_and_leaves_a_tenants_choice_alone(cloud):
    tenant = cloud.neutron.client()
    network, closed = tenant.network("10.0.0.0/24"), tenant.network("10.0.0.0/24")
    [subnet], [elsewhere] = network["subnets"], closed["subnets"]
    stock, _ = offered(cloud, "subnet_id", subnet)
    announced = {"announce": True, "projects": [tenant.project_id]}
    resolver = cloud.channel(protocol="dns", port=None, backends=None, **announced)
    time = cloud.channel(protocol="udp", port=123, **announced)
    tenant.update("network", network["id"], **{OPEN: [resolver["id"], time["id"]]})
    both = [OURS, *stock], [OURS]
    eventually(lambda: offered(cloud, "subnet_id", subnet), both)
    assert offered(cloud, "subnet_id", elsewhere) == (stock, [])
    assert tenant.show("subnet", subnet)["dns_nameservers"] == []

    later = tenant.create(
        "subnet", network_id=network["id"], cidr="10.0.1.0/24", ip_version=4, dns_nameservers=["192.0.2.9"]
    )
    eventually(lambda: offered(cloud, "subnet_id", later["id"]), (["192.0.2.9"], [OURS]))
    own = [{"opt_name": "ntp-server", "opt_value": "192.0.2.8"}]
    port = tenant.create("port", network_id=network["id"], fixed_ips=[{"subnet_id": subnet}], extra_dhcp_opts=own)
    eventually(lambda: offered(cloud, "port_id", port["id"]), (both[0], ["192.0.2.8"]))

    tenant.update("subnet", subnet, host_routes=[{"destination": "192.0.2.0/24", "nexthop": "10.0.0.9"}])
    eventually(lambda: offered(cloud, "subnet_id", subnet), both)
    cloud.neutron.run("neutron-ovn-db-sync-util", "--ovn-neutron_sync_mode", "repair")
    eventually(lambda: offered(cloud, "subnet_id", subnet), both)

    cloud.admin.update(CHANNEL, time["id"], announce=False)
    eventually(lambda: offered(cloud, "subnet_id", subnet), (both[0], []))
    tenant.update("network", network["id"], **{OPEN: []})
    eventually(lambda: offered(cloud, "subnet_id", subnet), (stock, []))
    eventually(lambda: offered(cloud, "port_id", port["id"]), (stock, ["192.0.2.8"]))
