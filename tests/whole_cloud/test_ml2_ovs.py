"""A first boot on ML2/OVS, where os-vif plugs the port and the extension hands it to Doorstep."""

from lab.whole_cloud.tenant import Tenant
from tests.whole_cloud import checks

DRIVER = "ovs"


def test_a_server_boots_from_doorstep(cloud):
    server = Tenant(cloud, "red").boot("one", checks.user_data("first"))
    checks.assert_booted_from_metadata(server, "first")
    checks.assert_reads_own_data(server)
    checks.wait_served_only_by(cloud, server.port["id"], server.host)
    checks.assert_hosts_are_well(cloud)
