"""Stock guests on a network with no router, with no step of the tenant's."""

import time

import pytest

from lab.backends import Echo
from lab.clients import cloudbase_init
from lab.guest import METADATA
from lab.services import servers
from lab.services.recipes import for_isolated_networks
from lab.system import wait_until
from lab.vm import cloud_image
from lab.vm.machine import Machine
from tests.guest.test_other_clients import rsa_key

CHANNEL = "external_service_channel"
LOCK = "import fcntl, sys, time; file = open(sys.argv[1], 'a'); fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)"


@pytest.fixture
def network(cloud):
    """Its channels end with the test."""
    yield cloud.tenant.network("10.0.0.0/24")
    for channel in cloud.neutron.admin.list(CHANNEL):
        cloud.neutron.admin.update(CHANNEL, channel["id"], shared=False)
        cloud.neutron.admin.delete(CHANNEL, channel["id"])


def wait_for_channels(server, count):
    wait_until(
        lambda: server.guest.request("/doorstep/v1/channels").text.count("protocol") == count, "the channels", 60
    )


@pytest.mark.timeout(900)
def test_a_stock_image_resolves_names_sets_its_clock_and_installs_a_package(cloud, network):
    for words in for_isolated_networks(cloud.lab):
        cloud.neutron.openstack(cloud.neutron.admin, *words)
    server = cloud.server(cloud.port(network))
    wait_for_channels(server, 3)
    vm = cloud_image.boot(cloud.lab, server.guest, with_clients=True)
    try:
        assert vm.run("getent", "hosts", "mirror.example.org").stdout.split()[0] == METADATA[4]
        vm.wait_until(lambda: abs(int(vm.run("date", "+%s").stdout) - time.time()) < 60, "the clock to be set", 200)
        # The VM's root is the lab machine's, so its own sources and proxies are left out.
        vm.run(
            "sh",
            "-c",
            "rm -r /etc/apt/*; echo 'deb [trusted=yes] http://mirror.example.org/ ./' >/etc/apt/sources.list",
        )
        vm.run("sh", "-c", ": >/var/lib/dpkg/status; apt-get update && apt-get install --yes lab-hello", timeout=400)
        assert vm.run("cat", "/lab-hello").stdout == "hello\n"
    finally:
        vm.stop()


def test_cloudbase_init_is_told_the_kms_host_unless_the_instance_has_its_own(cloud, network, tmp_path):
    keys = {"protocol": "tcp", "port": 1688, "backends": [str(Echo(cloud.lab))], "announce": True}
    cloud.neutron.admin.create(CHANNEL, name="kms", shared=True, mandatory=True, **keys)
    key = rsa_key(tmp_path / "key.pem")
    for metadata, expected in (({}, f"{METADATA[4]}:1688"), ({"kms_host": "own.example"}, "own.example")):
        server = cloud.server(cloud.port(network), user_data=b"#ps1\n", metadata=metadata, key=key)
        wait_for_channels(server, 1)
        assert cloudbase_init.boot(server.guest, "secret")["kms_host"] == expected


@pytest.mark.timeout(900)
def test_the_kernels_nfs_client_keeps_its_lock_through_a_reload_and_a_silence(cloud, network):
    nfs, admin = servers.nfs(cloud.lab).wait(), cloud.neutron.admin
    channel = admin.create(
        CHANNEL, name="nfs", protocol="tcp", port=2049, backends=[str(nfs)], shared=True, mandatory=True
    )
    server = cloud.server(cloud.port(network))
    wait_for_channels(server, 1)
    vm = Machine(cloud.lab, server.guest)
    try:
        vm.ip(
            "link set eth0 up mtu 1400",
            f"address add {server.guest.cidrs[0]} dev eth0",
            f"route add {METADATA[4]} dev eth0",
        )
        vm.run(
            "sh", "-c", f"modprobe nfsv4 && mount -i -t nfs4 -o vers=4.1,addr={METADATA[4]} {METADATA[4]}:/share /mnt"
        )
        holder = f"{LOCK}; open('/run/held', 'w'); sys.stdin.read(1)"
        holder += "; file.write('kept'); file.close(); open('/run/done', 'w')"
        vm.run("sh", "-c", 'mkfifo /run/go; python3 -c "$0" /mnt/file <>/run/go >/run/said 2>&1 &', holder)
        vm.wait_until(lambda: vm.succeeds("test", "-e", "/run/held"), "the lock")
        admin.update(CHANNEL, channel["id"], idle_timeout=4000)
        # This is longer than the server's lease. A client that has lost its lock gets an error at its next write.
        time.sleep(25)
        vm.run("sh", "-c", "echo >/run/go")
        vm.wait_until(lambda: vm.succeeds("test", "-e", "/run/done"), "the write")
        assert (nfs.folder / "share/file").read_text() == "kept"
    finally:
        vm.stop()
