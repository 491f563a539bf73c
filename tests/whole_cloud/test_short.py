"""The pass that CI runs: one boot and one live migration, on ML2/OVN."""

from lab.agent import COMMAND
from lab.whole_cloud.tenant import SSH_OPTIONS, Tenant, User
from tests.whole_cloud import checks


def test_a_server_boots_from_doorstep_and_is_served_after_a_live_migration(cloud):
    server = Tenant(cloud, "red").boot("one", checks.user_data("first"))
    checks.assert_booted_from_metadata(server, "first")
    checks.wait_served_only_by(cloud, server.port["id"], server.host)

    checks.migrate(User(cloud, cloud.keystone.admin), server)
    checks.assert_reads_own_data(server)
    checks.wait_served_only_by(cloud, server.port["id"], server.host)
    doorstep = cloud.doorsteps[server.host]
    proxy = f"ProxyCommand={COMMAND} connect --config-file {doorstep.config_file} %h %p"
    ssh = "ssh", *SSH_OPTIONS, "-n", "-i", server.key.private, "-o", proxy, f"root@{server.id}", "echo $SSH_CLIENT"
    assert doorstep.host.run(*ssh).stdout.startswith("169.254.169.254 ")

    claims = (issuer := checks.add_issuer(cloud)).verify(checks.identity_token(server, "vault"))
    assert claims["sub"] == f"project:{server.tenant.project_id}:instance:{server.id}"
    claim = [claims[name] for name in ("port_id", "instance_id", "project_id", "network_id")]
    (former,) = cloud.doorsteps.keys() - {server.host}
    assert issuer.ask_as_host(issuer.certificate(former), *claim).status == 403
    checks.assert_hosts_are_well(cloud)
