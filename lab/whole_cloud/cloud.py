"""The cloud, put together: Keystone, Placement, Glance, Nova, Neutron, and hypervisors that run Doorstep."""

from lab.agent import Doorstep
from lab.host import Host
from lab.openstack.keystone import Keystone
from lab.openstack.neutron import Neutron
from lab.openstack.ovs_agent import OvsAgent
from lab.openstack.services import RabbitMq
from lab.openstack.wsgi import PATIENCE
from lab.ovn import OvnCentral
from lab.system import wait_until
from lab.whole_cloud import image
from lab.whole_cloud.control import ControlPlane, token_check
from lab.whole_cloud.hypervisor import Hypervisor, SshKey
from lab.whole_cloud.public_network import MAPPING, PublicNetwork

IMAGE = "tiny"
# Each flavor's memory, in MiB.
FLAVORS = {"small": 256, "larger": 320}


class WholeCloud:
    """On `ovn` it has two hypervisors, and routers. On `ovs` it has one, and guests sit on the public network."""

    def __init__(self, lab, driver, keystone_sections=None):
        self.lab = lab
        self.ovn = OvnCentral(lab) if driver == "ovn" else None
        rabbit = RabbitMq(lab) if self.ovn else None
        self.keystone = Keystone(lab, sections=keystone_sections)
        services = self.keystone.add_account("services", "services", ("admin", "service"))
        self.neutron = self._start_neutron(services)
        self.control = ControlPlane(lab, self.keystone, services, rabbit or self.neutron.rabbit)

        cable, key = PublicNetwork(lab), SshKey(lab.directory / "hypervisors-key")
        hosts = [Host(lab, self.ovn) for _ in range(2 if self.ovn else 1)]
        self.hypervisors = [Hypervisor(host, hosts, key) for host in hosts]
        self.neutron.wait()
        for hypervisor in self.hypervisors:
            hypervisor.start_nova(self.control.nova_sections())
            self._connect(hypervisor.host, cable.join(hypervisor.host))
        self.control.wait()
        self.access_logs = {host.name: lab.directory / f"{host.name}-access.log" for host in hosts}
        self.doorsteps = {
            host.name: Doorstep(host, self.control.metadata, self.ovn, access_log=self.access_logs[host.name])
            for host in hosts
        }

        self.public = cable.publish(self.neutron.admin, **{"router:external" if self.ovn else "shared": True})
        self.image_id = self._add_image()
        for name, memory_mib in FLAVORS.items():
            self.control.add_flavor(name, memory_mib)
        self.control.admit(self.hypervisors)

    def wait_until(self, condition, what):
        """Patient, but fails at once, with its log, if a switch or nova-compute has died."""

        def alive_and_true():
            for each in self.hypervisors:
                for daemon in (each.host.vswitchd, each.compute):
                    daemon.require_running(what)
            return condition()

        return wait_until(alive_and_true, what, PATIENCE, interval=1)

    def _start_neutron(self, account):
        sections = {
            "DEFAULT": {
                "notify_nova_on_port_status_changes": True,
                "notify_nova_on_port_data_changes": True,
                # On ML2/OVS the OVS agent answers DHCP.
                "enable_traditional_dhcp": False,
                "agent_down_time": PATIENCE,
            },
            "nova": account.options,
            **token_check(account),
        }
        neutron = Neutron(self.lab, self.ovn, channels=True, sections=sections, wait=False, keystone=self.keystone)
        self.keystone.add_service("network", neutron.url)
        return neutron

    def _connect(self, host, tunnel_address):
        if self.ovn:
            settings = {
                "ovn-encap-ip": tunnel_address,
                "ovn-bridge-mappings": MAPPING,
                "ovn-cms-options": "enable-chassis-as-gw" if host is self.hypervisors[0].host else "",
            }
            host.vsctl("set", "Open_vSwitch", ".", *(f'external_ids:{k}="{v}"' for k, v in settings.items()))
        else:
            sections = {"ovs": {"bridge_mappings": MAPPING, "local_ip": tunnel_address}}
            OvsAgent(host, self.neutron, extensions=("dhcp", "doorstep"), sections=sections)

    def _add_image(self):
        kernel, initramfs, disk = image.build(self.lab.folder("image"))
        parts = {
            "kernel_id": self.control.add_image(f"{IMAGE}-kernel", kernel, "aki", "aki"),
            "ramdisk_id": self.control.add_image(f"{IMAGE}-initramfs", initramfs, "ari", "ari"),
        }
        return self.control.add_image(IMAGE, disk, "raw", "bare", os_command_line=image.KERNEL_OPTIONS, **parts)
