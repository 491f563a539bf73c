"""A real Neutron server on MariaDB: ML2/OVN when given an OvnCentral, otherwise ML2/OVS on RabbitMQ."""

import shutil
import uuid

from lab.agent import write_ini
from lab.openstack.access_log import AccessLog
from lab.openstack.rest import Client
from lab.openstack.services import MariaDb, RabbitMq
from lab.openstack.venvs import NEUTRON
from lab.system import run, wait_until


class Neutron:
    """`channels` loads Doorstep's service plugin. With `wait=False`, call `wait` before use.

    With a `keystone`, its tokens are the only ones that count, and `sections` must say how to check them.
    """

    def __init__(self, lab, ovn=None, channels=False, sections=None, wait=True, keystone=None, code=None):
        self.lab, self.ovn, self.keystone = lab, ovn, keystone
        self.address, self.port = lab.address, lab.free_port()
        self.url = f"http://{self.address}:{self.port}"
        self.directory = lab.folder(lab.unique("neutron"))
        self.config_file = self.directory / "neutron.conf"
        self.env = NEUTRON.env | {
            "OS_NEUTRON_CONFIG_DIR": str(self.directory),
            "OS_NEUTRON_CONFIG_FILES": self.config_file.name,
            "TMPDIR": str(self.directory),
            "ASGI_WORKERS": "1",
        }
        if code:
            # This folder's copy of Doorstep is found before the checkout's.
            self.env["PYTHONPATH"] = f"{code}:{self.env['PYTHONPATH']}"
        self.admin = self.client("admin", ("admin", "member", "reader"))
        if keystone:
            self.admin.token = keystone.admin_token
            self.env["GUNICORN_CMD_ARGS"] = "--keep-alive=0"
        self.rabbit = None if ovn else RabbitMq(lab)
        self.database = MariaDb(lab, NEUTRON.cached("database", self._migrate))
        self._configure(channels, sections or {})
        if channels:
            self.manage("--subproject", "doorstep", "upgrade", "heads")
        if self.rabbit:
            self.rabbit.wait()
        self.access_log = AccessLog(self.directory)
        self.api = lab.daemon(
            f"{self.directory.name}-api",
            *(NEUTRON.program("gunicorn"), f"--bind={self.address}:{self.port}", "--threads=4"),
            *("--timeout=300", "--no-control-socket", *self.access_log.options, "lab_neutron_wsgi:application"),
            env=self.env,
        )
        self.rpc = None if ovn else self.daemon("neutron-rpc-server")
        if wait:
            self.wait()

    def wait(self):
        self.api.wait_until(self._answers, "Neutron to answer", 180)

    def client(self, project_id=None, roles=("member", "reader")):
        """A client in that project, or in a new one."""
        return Client(self.address, self.port, project_id or uuid.uuid4().hex, roles)

    def openstack(self, client, *words, check=True):
        """Run the real `openstack` command as that client."""
        credentials = "--os-auth-type=admin_token", f"--os-token={client.token}", f"--os-endpoint={self.url}"
        env = NEUTRON.env | {"HOME": str(self.directory)}
        return run(NEUTRON.program("openstack"), *credentials, *words, env=env, check=check)

    def manage(self, *words):
        return self.run("neutron-db-manage", *words)

    def run(self, program, *words):
        return run(NEUTRON.program(program), "--config-file", self.config_file, *words, env=self.env)

    def daemon(self, program):
        command = NEUTRON.program(program), "--config-file", self.config_file
        return self.lab.daemon(f"{self.directory.name}-{program}", *command, env=self.env)

    def bind(self, port, host, instance_id):
        """What Nova asks of Neutron before it plugs a port."""
        binding = {"binding:host_id": host.name, "device_owner": "compute:nova", "device_id": instance_id}
        return self.admin.update("port", port["id"], **binding)

    def wait_active(self, port, kind="port"):
        def is_active():
            return self.admin.show(kind, port["id"])["status"] == "ACTIVE"

        wait_until(is_active, f"{kind} {port['id']} to be ACTIVE", 120, interval=0.2)

    def _answers(self):
        try:
            return self.admin.call("GET", "networks?limit=1")
        except ConnectionError:
            return None

    def _migrate(self, folder):
        database = MariaDb(self.lab)
        write_ini(self.config_file, {"database": {"connection": database.url}})
        self.manage("--subproject", "neutron", "upgrade", "heads")
        database.save(folder)

    def _configure(self, channels, extra):
        paste = self.directory / "api-paste.ini"
        shutil.copy(NEUTRON.path / "etc/neutron/api-paste.ini", paste)
        if not self.keystone:
            paste.write_text(paste.read_text().replace("keystonemiddleware.auth_token:", "lab_tokens:"))
        plugins = ["ovn-router" if self.ovn else "router", "trunk", *(["doorstep"] if channels else [])]
        overlay = "geneve" if self.ovn else "vxlan"
        sections = {
            "DEFAULT": {
                "core_plugin": "ml2",
                "service_plugins": ",".join(plugins),
                "transport_url": self.rabbit.url if self.rabbit else "fake:/",
                "state_path": self.directory,
                "api_paste_config": paste,
                "rpc_workers": 1,
                "rpc_state_report_workers": 0,
                "dhcp_agent_notification": False,
                "notify_nova_on_port_status_changes": False,
                "notify_nova_on_port_data_changes": False,
            },
            "database": {"connection": self.database.url},
            "oslo_concurrency": {"lock_path": self.directory / "lock"},
            "quotas": {f"quota_{kind}": -1 for kind in ("network", "subnet", "port")},
            "ml2": {
                "mechanism_drivers": "ovn" if self.ovn else "openvswitch",
                "type_drivers": f"{overlay},flat,vlan,local",
                "project_network_types": overlay,
                # Older releases know only this name.
                "tenant_network_types": overlay,
                "extension_drivers": "port_security",
            },
            f"ml2_type_{overlay}": {"vni_ranges": "1:2000"},
        }
        if self.ovn:
            sections["ml2_type_geneve"]["max_header_size"] = 38
            sections["ovn"] = {
                "ovn_nb_connection": self.ovn.nb,
                "ovn_sb_connection": self.ovn.sb,
                "ovn_metadata_enabled": True,
            }
        for section, options in extra.items():
            sections.setdefault(section, {}).update(options)
        write_ini(self.config_file, sections)
