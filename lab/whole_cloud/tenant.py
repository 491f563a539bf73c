"""What a user does with the cloud: the real `openstack` command, and `ssh` into a server."""

import json

from lab.jobs import NO_DHCP
from lab.openstack.rest import Client
from lab.openstack.venvs import NEUTRON
from lab.openstack.wsgi import PATIENCE
from lab.system import run
from lab.whole_cloud.cloud import IMAGE
from lab.whole_cloud.hypervisor import SshKey

# Only ever dialled from inside a guest.
METADATA = "http://169.254.169.254"
SSH_OPTIONS = ("-F", "none", "-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null")
SSH_OPTIONS += ("-o", "IdentitiesOnly=yes", "-o", "IdentityAgent=none", "-o", "BatchMode=yes", "-o", "LogLevel=ERROR")


class User:
    def __init__(self, cloud, account):
        self.cloud, self.account = cloud, account
        self.directory = cloud.lab.folder(f"home/{account.username}")
        self.env = NEUTRON.env | account.env | {"HOME": str(self.directory)}

    def run(self, *words, check=True):
        return run(NEUTRON.program("openstack"), *words, env=self.env, check=check, timeout=2 * PATIENCE)

    def ask(self, *words):
        return json.loads(self.run(*words, "--format", "json").stdout)


class Tenant(User):
    """A member of a new project, with a key, and a network named `private` from which `ssh` is let in."""

    def __init__(self, cloud, name):
        super().__init__(cloud, cloud.keystone.add_account(name, name))
        self.project_id = cloud.keystone.find("project", name)
        # Setting the scene through the API spares the seconds that each command takes to start.
        self.neutron = Client(cloud.neutron.address, cloud.neutron.port, self.project_id, ())
        self.neutron.token = self.token = cloud.keystone.token(self.account)
        self.network = self._add_routed_network() if cloud.ovn else cloud.public
        (group,) = self.neutron.list("security_group", name="default")
        ssh = {"direction": "ingress", "protocol": "tcp", "port_range_min": 22, "port_range_max": 22}
        self.neutron.create("security_group_rule", security_group_id=group["id"], **ssh)
        self.key = self.add_key(name)

    def add_key(self, name):
        key = SshKey(self.directory / name)
        self.run("keypair", "create", "--public-key", key.public, name)
        return key

    def write(self, name, text):
        (self.directory / name).write_text(text)
        return self.directory / name

    def boot(self, name, user_data, *options):
        """Return once the server takes SSH. `options` replace the usual NIC."""
        usual = "--image", IMAGE, "--flavor", "small", "--key-name", self.key.private.name
        options = options or ("--network", self.network["id"])
        file = self.write(f"{name}.user-data", user_data)
        created = self.ask("server", "create", *usual, "--user-data", file, *options, name)
        server = Server(self, created["id"], name, user_data)
        server.wait_status("ACTIVE")
        (port,) = self.neutron.list("port", device_id=server.id)
        server.port, server.address = port, port["fixed_ips"][0]["ip_address"]
        if self.cloud.ovn:
            floating = self.neutron.create(
                "floatingip", floating_network_id=self.cloud.public["id"], port_id=port["id"]
            )
            server.address = floating["floating_ip_address"]
        server.wait_ssh()
        return server

    def _add_routed_network(self):
        network = self.neutron.network("10.0.0.0/24", name="private")
        router = self.neutron.create(
            "router", name="router", external_gateway_info={"network_id": self.cloud.public["id"]}
        )
        self.neutron.call("PUT", f"routers/{router['id']}/add_router_interface", {"subnet_id": network["subnets"][0]})
        return network


class Server:
    def __init__(self, tenant, server_id, name, user_data):
        self.tenant, self.id, self.name, self.user_data = tenant, server_id, name, user_data
        self.key, self.port, self.address = tenant.key, None, None

    def record(self):
        """As an admin sees it."""
        return self.nova("GET", "")["server"]

    @property
    def host(self):
        return self.record()["OS-EXT-SRV-ATTR:host"]

    def console(self):
        return self.nova("POST", "/action", {"os-getConsoleOutput": {}})["output"]

    def wait_status(self, status):
        """Until Nova has also finished with the server."""

        def arrived():
            record = self.record()
            if record["status"] == "ERROR":
                raise RuntimeError(f"{self.name} failed: {record.get('fault')}")
            return record["status"] == status and record["OS-EXT-STS:task_state"] is None

        self.tenant.cloud.wait_until(arrived, f"{self.name} to be {status}")

    def ssh(self, command, key=None, check=True, connect_timeout=120):
        options = *SSH_OPTIONS, "-n", "-o", f"ConnectTimeout={connect_timeout}", "-i", (key or self.key).private
        return run("ssh", *options, f"root@{self.address}", command, check=check, timeout=PATIENCE)

    def wait_ssh(self):
        def lets_in():
            done = self.ssh("true", check=False, connect_timeout=10)
            if "Permission denied" in done.stderr:
                raise PermissionError("its key is not the tenant's")
            if done.returncode and "no lease, failing" in self.console():
                links = self.tenant.cloud.doorsteps[self.host].host.run("ip", "-stats", "link").stdout
                raise RuntimeError(f"{NO_DHCP}. The host's links:\n{links}")
            return done.returncode == 0

        try:
            self.tenant.cloud.wait_until(lets_in, "SSH")
        except (TimeoutError, PermissionError) as error:
            raise RuntimeError(f"no way into {self.name}: {error}. Its console:\n{self.console()[-4000:]}") from None

    def fetch(self, path, interface="eth0"):
        """One request from the guest, with no retry. `path` may begin with a port."""
        return self.ssh(f"curl -fsS --max-time 120 --interface {interface} {METADATA}{path}").stdout

    def nova(self, method, path, body=None):
        cloud = self.tenant.cloud
        return cloud.control.nova.call(cloud.keystone.admin_token, method, f"/v2.1/servers/{self.id}{path}", body)
