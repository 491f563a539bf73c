"""A real VM on an IPv6-only network, whose router advertises a route to the metadata address."""

import json

import pytest

from lab.guest import METADATA
from lab.traffic import META_DATA
from lab.vm import cloud_image


@pytest.mark.timeout(900)
def test_a_vm_that_takes_the_advertised_route_is_served_through_its_router(cloud):
    tenant = cloud.tenant
    network = tenant.network()
    slaac = {"ipv6_ra_mode": "slaac", "ipv6_address_mode": "slaac"}
    subnet = tenant.create("subnet", network_id=network["id"], cidr="fd00:66::/64", ip_version=6, **slaac)
    tenant.call("PUT", f"routers/{tenant.create('router')['id']}/add_router_interface", {"subnet_id": subnet["id"]})
    server = cloud.server(cloud.port(network))
    vm = cloud_image.boot_without_cloud_init(cloud.lab, server.guest)
    try:

        def advertised():
            return json.loads(vm.run("ip", "-json", "-6", "route", "show", METADATA[6], "proto", "ra").stdout)

        [route] = vm.wait_until(advertised, "systemd-networkd to take the route", 300)
        nic = route["dev"]
        assert f"via {route['gateway']}" in vm.run("ip", "-6", "route", "get", METADATA[6], "oif", nic).stdout
        # This is the first request, and it is not repeated.
        url = f"http://[{METADATA[6]}%25{nic}]{META_DATA}"
        assert json.loads(vm.run("curl", "--fail", "--silent", "--max-time", 100, url).stdout)["uuid"] == server.id
        assert vm.succeeds("ping", "-c", 1, "-W", 30, f"{METADATA[6]}%{nic}")
        assert vm.run("ip", "-6", "neighbour", "show", METADATA[6]).stdout == ""
    finally:
        vm.stop()
