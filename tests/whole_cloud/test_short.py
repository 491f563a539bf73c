"""The pass that CI runs: one boot and one live migration, on ML2/OVN."""

from lab.whole_cloud.tenant import Tenant, User
from tests.whole_cloud import checks


def test_a_server_boots_from_doorstep_and_is_served_after_a_live_migration(cloud):
    server = Tenant(cloud, "red").boot("one", checks.user_data("first"))
    checks.assert_booted_from_metadata(server, "first")
    checks.wait_served_only_by(cloud, server.port["id"], server.host)

    checks.migrate(User(cloud, cloud.keystone.admin), server)
    checks.assert_reads_own_data(server)
    checks.wait_served_only_by(cloud, server.port["id"], server.host)
    checks.assert_hosts_are_well(cloud)
