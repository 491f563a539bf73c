"""The services that turn `openstack server create` into a request to a hypervisor: Placement, Glance and Nova."""

import shutil

from lab.agent import SECRET, write_ini
from lab.openstack.keystone import REGION
from lab.openstack.services import MariaDb
from lab.openstack.venvs import CHECKOUT, COMPUTE
from lab.openstack.wsgi import PATIENCE, Api
from lab.system import run, wait_until

_DATABASES = ("placement", "glance", "nova_api", "nova", "nova_cell0")


def token_check(account):
    """The section with which a service checks its callers' tokens."""
    return {"keystone_authtoken": {**account.options, "www_authenticate_uri": account.auth_url}}


def _rules_for_the_issuer():
    """These are the manual's own lines."""
    return (CHECKOUT / "docs/identity.md").read_text().partition("```yaml\n")[2].partition("```")[0]


class ControlPlane:
    """`account` is the one that services use with each other. Call `wait` before use."""

    def __init__(self, lab, keystone, account, rabbit):
        self.lab, self.keystone = lab, keystone
        self._account, self._rabbit = account, rabbit
        self.directory = lab.folder(lab.unique("control"))
        for paste in ("nova/api-paste.ini", "glance/glance-api-paste.ini"):
            shutil.copy(COMPUTE.path / "etc" / paste, self.directory)
        database = MariaDb(lab, COMPUTE.cached("-".join(_DATABASES), self._migrate))
        urls = self._configure(database)
        (self.directory / "nova-policy.yaml").write_text(_rules_for_the_issuer())
        self.placement = self._serve("placement", "placement.wsgi.api", 8778)
        self.glance = self._serve("glance", "glance.wsgi.api", 9292)
        keystone.add_service("placement", self.placement.url)
        keystone.add_service("image", self.glance.url)
        self._manage("nova", "cell_v2", "map_cell0", "--database_connection", urls["nova_cell0"])
        self._manage("nova", "cell_v2", "create_cell", "--name", "cell1")
        rabbit.wait()
        self.nova = self._serve("nova", "nova.wsgi.osapi_compute", 8774)
        self.metadata = self._serve("nova-metadata", "nova.wsgi.metadata", 8775)
        keystone.add_service("compute", f"{self.nova.url}/v2.1")
        self.placement.wait()
        self._workers = [
            lab.daemon(name, COMPUTE.program(name), "--config-file", self.directory / "nova.conf", env=COMPUTE.env)
            for name in ("nova-conductor", "nova-scheduler")
        ]

    def wait(self):
        for api in (self.glance, self.nova, self.metadata):
            api.wait()

    def nova_sections(self):
        """What the controller and the hypervisors have in common."""
        credentials = {**self._account.options, "region_name": REGION}
        return {
            "DEFAULT": {
                "transport_url": self._rabbit.url,
                # A busy machine must not make a service look dead.
                "rpc_response_timeout": PATIENCE,
                "service_down_time": PATIENCE,
                "report_interval": 60,
            },
            "oslo_messaging_rabbit": {"heartbeat_timeout_threshold": 0},
            "notifications": {"notification_format": "unversioned"},
            "oslo_messaging_notifications": {"driver": "noop"},
            "service_user": {"send_service_user_token": True, **self._account.options},
            "placement": credentials,
            "neutron": {**credentials, "service_metadata_proxy": True, "metadata_proxy_shared_secret": SECRET},
            "vnc": {"enabled": False},
            **token_check(self._account),
        }

    def admit(self, hypervisors):
        """Return once the scheduler can choose each of them."""
        token = self.keystone.admin_token

        def have_resources():
            for daemon in (*self._workers, *(each.compute for each in hypervisors)):
                daemon.require_running("the hypervisors had reported their resources")
            providers = self.placement.call(token, "GET", "/resource_providers")["resource_providers"]
            paths = [f"/resource_providers/{each['uuid']}/inventories" for each in providers]
            stocked = [path for path in paths if self.placement.call(token, "GET", path)["inventories"]]
            return len(stocked) == len(hypervisors)

        wait_until(have_resources, "the hypervisors to report their resources", PATIENCE, interval=1)
        self._manage("nova", "cell_v2", "discover_hosts")

    def add_image(self, name, file, disk_format, container_format, **properties):
        fields = {"name": name, "disk_format": disk_format, "container_format": container_format, **properties}
        token = self.keystone.admin_token
        image = self.glance.call(token, "POST", "/v2/images", {"visibility": "public", **fields})
        self.glance.call(token, "PUT", f"/v2/images/{image['id']}/file", file.read_bytes())
        return image["id"]

    def add_flavor(self, name, memory_mib):
        flavor = {"id": name, "name": name, "ram": memory_mib, "vcpus": 1, "disk": 1}
        self.nova.call(self.keystone.admin_token, "POST", "/v2.1/flavors", {"flavor": flavor})

    def _serve(self, name, module, port):
        env = {f"OS_{service}_CONFIG_DIR": str(self.directory) for service in ("NOVA", "GLANCE", "PLACEMENT")}
        return Api(self.lab, name, COMPUTE, module, port, env)

    def _manage(self, service, *words):
        file = self.directory / ("glance-api.conf" if service == "glance" else f"{service}.conf")
        run(COMPUTE.program(f"{service}-manage"), "--config-file", file, *words, env=COMPUTE.env, timeout=PATIENCE)

    def _migrate(self, folder):
        database = MariaDb(self.lab)
        self._configure(database, cell="nova_cell0")
        self._manage("nova", "db", "sync", "--local_cell")
        self._configure(database)
        self._manage("nova", "db", "sync", "--local_cell")
        self._manage("nova", "api_db", "sync")
        self._manage("placement", "db", "sync")
        self._manage("glance", "db", "sync")
        database.save(folder)

    def _configure(self, database, cell="nova"):
        urls = {name: database.database(name) for name in _DATABASES}
        common = {**token_check(self._account), "oslo_concurrency": {"lock_path": self.directory / "lock"}}
        placement = {"placement_database": {"connection": urls["placement"]}}
        glance = {
            "DEFAULT": {"enabled_backends": "files:file"},
            "database": {"connection": urls["glance"]},
            "paste_deploy": {"flavor": "keystone", "config_file": self.directory / "glance-api-paste.ini"},
            "glance_store": {"default_backend": "files"},
            **{
                store: {"filesystem_store_datadir": self.directory / store}
                for store in ("files", "os_glance_staging_store", "os_glance_tasks_store")
            },
        }
        nova = self.nova_sections() | {
            "database": {"connection": urls[cell]},
            "api_database": {"connection": urls["nova_api"]},
            "oslo_policy": {"policy_file": self.directory / "nova-policy.yaml"},
            "conductor": {"workers": 1},
            "scheduler": {"workers": 1},
            "filter_scheduler": {"enabled_filters": "ComputeFilter,DifferentHostFilter"},
            # By default Nova may serve a rebuilt server its former key and user data for 15 s.
            "api": {"metadata_cache_expiration": 2},
        }
        nova["DEFAULT"] |= {"state_path": self.directory, "host": "controller", "my_ip": self.lab.address}
        for name, sections in (("placement", placement), ("glance-api", glance), ("nova", nova)):
            write_ini(self.directory / f"{name}.conf", common | sections)
        return urls
