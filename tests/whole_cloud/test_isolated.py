"""A stock Debian server on a network with no router, whose tenant gives it no user data and takes no step."""

from lab.agent import COMMAND
from lab.guest import METADATA
from lab.services.recipes import for_isolated_networks
from lab.whole_cloud import debian_image
from lab.whole_cloud.tenant import SSH_OPTIONS, Server, Tenant, User


def test_it_resolves_names_sets_its_clock_and_installs_a_package(cloud):
    for words in for_isolated_networks(cloud.lab):
        User(cloud, cloud.keystone.admin).run(*words)
    cloud.control.add_flavor("debian", 768)
    tenant, image = Tenant(cloud, "red"), debian_image.add_to(cloud.control)
    network = tenant.neutron.network("10.9.0.0/24", name="isolated")
    words = "--image", image, "--flavor", "debian", "--key-name", tenant.key.private.name, "--network", network["id"]
    server = Server(tenant, tenant.ask("server", "create", *words, "one")["id"], "one", None)
    server.wait_status("ACTIVE")
    try:
        cloud.wait_until(lambda: " finished at " in server.console(), "cloud-init")
    finally:
        print(server.console()[-6000:])
    doorstep = cloud.doorsteps[server.host]

    def ssh(command):
        proxy = f"ProxyCommand={COMMAND} connect --config-file {doorstep.config_file} %h %p"
        options = *SSH_OPTIONS, "-n", "-i", server.key.private, "-o", proxy
        return doorstep.host.run("ssh", *options, f"debian@{server.id}", command, timeout=600).stdout

    assert ssh("getent hosts mirror.example.org").split()[0] == METADATA[4]
    assert ssh("timedatectl show -P NTPSynchronized; timedatectl show-timesync -P ServerAddress").split() == [
        "yes",
        METADATA[4],
    ]
    assert ssh("sudo apt-get update && sudo apt-get install --yes lab-hello && cat /lab-hello").endswith("\nhello\n")
