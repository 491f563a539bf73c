"""Channels from the API, all the way to guests, on both drivers."""

import json

from lab.system import wait_until
from tests.openstack.cloud import CHANNEL, OPEN, echo, echo_backend, eventually, is_cut


def boot_with_channel(cloud):
    tenant = cloud.neutron.client()
    channel = cloud.channel(backends=[echo_backend(cloud.lab)], projects=[tenant.project_id])
    vm = cloud.boot(tenant, tenant.network("10.0.0.0/24", **{OPEN: [channel["id"]]}))
    assert echo(vm.guest, channel) == b"hello"
    return channel, vm


def test_an_admin_creates_and_a_tenant_enables_and_disables(cloud):
    tenant = cloud.neutron.client()
    vm = cloud.boot(tenant, tenant.network("10.0.0.0/24", "fd00::/64", name="private"))
    neighbour = cloud.boot(tenant, tenant.network("10.0.0.0/24"))

    def openstack(client, line):
        return cloud.neutron.openstack(client, "network", "channel", *line.split()).stdout

    definition = f"--protocol tcp --port 1688 --backend {echo_backend(cloud.lab)} --project {tenant.project_id}"
    channel = json.loads(openstack(cloud.admin, f"create licence {definition} -f json"))
    assert echo(vm.guest, channel) == b""

    openstack(tenant, "enable licence --network private")
    eventually(lambda: echo(vm.guest, channel), b"hello")
    assert echo(vm.guest, channel, family=6) == b"hello"
    assert echo(neighbour.guest, channel) == b""
    assert [each["name"] for each in vm.document("/doorstep/v1/channels")["channels"]] == ["licence"]

    with vm.guest.connect(1688) as connection:
        connection.sendall(b"open")
        assert connection.recv(4) == b"open"
        openstack(tenant, "disable licence --network private")
        assert is_cut(connection)
    assert echo(vm.guest, channel) == b""


def test_a_new_backend_and_a_withdrawn_offer_reach_the_guest(cloud):
    channel, vm = boot_with_channel(cloud)
    cloud.admin.update(CHANNEL, channel["id"], backends=[echo_backend(cloud.lab, b"new:")])
    eventually(lambda: echo(vm.guest, channel), b"new:hello")
    with vm.guest.connect(channel["port"]) as connection:
        connection.sendall(b"open")
        assert connection.recv(8) == b"new:open"
        cloud.admin.update(CHANNEL, channel["id"], projects=[])
        assert is_cut(connection)


def test_the_hosts_file_wins_a_clash_and_status_says_so(ovn_cloud):
    channel, vm = boot_with_channel(ovn_cloud)
    file = ovn_cloud.doorstep.sections["doorstep"]["channels_file"]
    backend = echo_backend(ovn_cloud.lab, b"file:")
    keys = f'protocol = "tcp"\nport = {channel["port"]}\nbackends = ["{backend}"]\nnetworks = ["*"]\n'
    file.write_text(f"[channels.local]\n{keys}")
    try:
        eventually(lambda: echo(vm.guest, channel), b"file:hello")
        report = ovn_cloud.doorstep.command("status").stdout
        assert any(channel["name"] in line and "local" in line for line in report.splitlines()), report
    finally:
        file.write_text("[channels]\n")
    eventually(lambda: echo(vm.guest, channel), b"hello")


def test_an_ovs_host_serves_through_an_outage_and_then_learns_of_a_revocation(ovs_cloud):
    assert ovs_cloud.doorstep.agent.running
    channel, vm = boot_with_channel(ovs_cloud)
    broker, agent = ovs_cloud.neutron.rabbit, ovs_cloud.agents[ovs_cloud.host]
    # A call of Neutron's own that dies with the broker would stall its agent for minutes.
    agent.wait_idle()
    broker.server.stop()
    try:
        wait_until(lambda: "AMQP server on" in agent.output(), "the agent to miss the broker", 120)
        # No notice of this is ever sent.
        ovs_cloud.neutron.database.sql(f"DELETE FROM doorstep_openings WHERE channel_id = '{channel['id']}'")
        assert echo(vm.guest, channel) == b"hello"
    finally:
        broker.server.start()
        broker.wait()
    eventually(lambda: echo(vm.guest, channel), b"", timeout=180)
