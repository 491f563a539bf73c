"""Tempest and neutron-tempest-plugin, as they are released, aimed at the cloud."""

from lab.agent import write_ini
from lab.openstack.keystone import REGION
from lab.openstack.venvs import TEMPEST
from lab.openstack.wsgi import PATIENCE
from lab.system import run


class Tempest:
    def __init__(self, cloud):
        self.directory = cloud.lab.folder(cloud.lab.unique("tempest"))
        admin = cloud.keystone.admin
        sections = {
            "DEFAULT": {"log_file": self.directory / "tempest.log"},
            "oslo_concurrency": {"lock_path": self.directory},
            "auth": {
                "admin_username": admin.username,
                "admin_password": admin.password,
                "admin_project_name": admin.project_name,
                "admin_domain_name": "Default",
            },
            "identity": {"uri_v3": cloud.keystone.url, "region": REGION},
            "service_available": {"neutron": True, "cinder": False, "swift": False},
            "service-clients": {"http_timeout": PATIENCE},
            "compute": {"image_ref": cloud.image_id, "flavor_ref": "small", "build_timeout": PATIENCE},
            # The image reads no config drive, so its key can only have come from Doorstep.
            "compute-feature-enabled": {"metadata_service": True, "config_drive": False},
            "network": {"public_network_id": cloud.public["id"], "floating_network_name": cloud.public["name"]},
            "network-feature-enabled": {"available_features": "ipv6_metadata"},
            "validation": {"run_validation": True, "image_ssh_user": "root"},
            "neutron_plugin_options": {"default_image_is_advanced": True},
        }
        write_ini(self.directory / "tempest.conf", sections)

    def run(self, test):
        """Run one test, by its full name, and return unittest's report."""
        env = TEMPEST.env | {"TEMPEST_CONFIG_DIR": str(self.directory), "TEMPEST_CONFIG": "tempest.conf"}
        command = TEMPEST.program("python"), "-m", "unittest", test
        return run(*command, env=env, cwd=self.directory, check=False, timeout=3 * PATIENCE).stderr
