"""A first boot on ML2/OVS, where os-vif plugs the port and the extension hands it to Doorstep."""

import pytest

from lab.whole_cloud.tenant import Tenant
from tests.whole_cloud import checks

DRIVER = "ovs"


@pytest.fixture(scope="module")
def server(cloud):
    return Tenant(cloud, "red").boot("one", checks.user_data("first"))


@pytest.mark.parametrize("reboot", [None, "--soft", "--hard"], ids=["first boot", "soft reboot", "hard reboot"])
def test_a_server_boots_from_doorstep(cloud, server, reboot):
    if reboot:
        boot = checks.boot_id(server)
        server.tenant.run("server", "reboot", reboot, server.name)
        server.wait_status("ACTIVE")
        server.wait_ssh()
        assert checks.boot_id(server) != boot
    checks.assert_booted_from_metadata(server, "first")
    checks.assert_reads_own_data(server)
    checks.wait_served_only_by(cloud, server.port["id"], server.host)
    checks.assert_hosts_are_well(cloud)
