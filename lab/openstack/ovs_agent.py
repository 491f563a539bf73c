"""The real neutron-openvswitch-agent on a lab host, and plugging guests in as Nova does."""

import re
import signal

from lab.agent import SECRET, write_ini
from lab.host import DATAPATH
from lab.openstack.venvs import NEUTRON
from lab.system import ip


class OvsAgent:
    """`extensions` may hold "doorstep", or "metadata_path", which needs `nova`.

    `firewall` is "openvswitch", "noop" or "iptables_hybrid". With `wait=False`, call `wait` before use.
    """

    def __init__(
        self,
        host,
        neutron,
        extensions=("doorstep",),
        firewall="openvswitch",
        nova=None,
        sections=None,
        wait=True,
    ):
        self.host, self.neutron = host, neutron
        self.directory = host.lab.folder(f"{host.name}/ovs-agent")
        self.config_file = self.directory / "agent.ini"
        self._peer = "metadata_path" in extensions
        self.sections = {
            "DEFAULT": {"host": host.name, "transport_url": neutron.rabbit.url, "state_path": self.directory},
            "oslo_concurrency": {"lock_path": self.directory / "lock"},
            "agent": {"root_helper": "env", "extensions": ",".join(extensions), "tunnel_types": "vxlan"},
            "ovs": {"datapath_type": DATAPATH, "ovsdb_connection": host.ovsdb, "local_ip": host.address},
            "securitygroup": {"firewall_driver": firewall, "enable_ipset": False},
        }
        host.add_bridge("br-int", "fail_mode=secure")
        if self._peer:
            self.sections["ovs"]["bridge_mappings"] = "meta:br-meta"
            self.sections["METADATA"] = {
                "nova_metadata_host": nova.address,
                "nova_metadata_port": nova.port,
                "metadata_proxy_shared_secret": SECRET,
            }
        self.configure(sections or {})
        for mapping in filter(None, self.sections["ovs"].get("bridge_mappings", "").split(",")):
            host.add_bridge(mapping.partition(":")[2])
        self._log_start = 0
        program = [NEUTRON.program("neutron-openvswitch-agent")]
        if self._peer:
            program = [NEUTRON.program("python"), "-m", "lab_peer_agent"]
        self.daemon = host.daemon("ovs-agent", *program, "--config-file", self.config_file, env=NEUTRON.env)
        if wait:
            self.wait()

    def configure(self, sections):
        """Takes effect at the next start."""
        for section, options in sections.items():
            self.sections.setdefault(section, {}).update(options)
        write_ini(self.config_file, self.sections)

    def output(self):
        """The log since the last start."""
        return self.daemon.output()[self._log_start :]

    def wait(self):
        """Until the agent has wired the ports that it found."""
        self.daemon.wait_until(lambda: "iteration:0 completed" in self.output(), "its first pass", 240)
        if self._peer and DATAPATH == "netdev":
            self.host.run("ethtool", "-K", "tap-meta", "tx", "off")

    def wait_idle(self):
        """Until a whole pass of the agent has found nothing to do."""
        start = len(self.output())
        idle = re.compile(r"iteration:(\d+) started\n.*iteration:\1 completed")
        self.daemon.wait_until(lambda: idle.search(self.output(), start), "an idle pass", 240)

    def has_cleaned_up(self):
        """Whether it has deleted its last run's flows, which it does at the first port event after start."""
        return "cleanup stale flows. Elapsed" in self.output()

    def stop(self):
        self.daemon.stop(signal.SIGKILL)

    def start(self):
        self._log_start = len(self.daemon.output())
        self.daemon.start()
        self.wait()


def plug(guest, port, bridge="br-int", hybrid=False):
    """Put a guest on its host's switch, as os-vif does, on either driver. Returns the switch port's name.

    `port` is Neutron's, already bound. A trunk's parent goes on the bridge that its binding names.
    """
    host, name = guest.host, guest.tap
    bridge = port.get("binding:vif_details", {}).get("bridge_name", bridge)
    if bridge != "br-int":
        host.add_bridge(bridge)
    if hybrid:
        # Neutron's iptables rules find the guest by these names.
        tap, linux_bridge, inner, name = (prefix + port["id"][:11] for prefix in ("tap", "qbr", "qvb", "qvo"))
        ip(
            f"link set {guest.tap} down",
            f"link set {guest.tap} name {tap}",
            f"link add {linux_bridge} type bridge",
            f"link add {inner} type veth peer name {name}",
            *(f"link set {member} master {linux_bridge}" for member in (tap, inner)),
            *(f"link set {link} arp off up" for link in (tap, linux_bridge, inner, name)),
            namespace=host.namespace,
        )
        guest.tap = tap
    ids = {"iface-id": port["id"], "attached-mac": port["mac_address"], "vm-uuid": port["device_id"]}
    ids |= {"iface-status": "active"} | ({"bridge_name": bridge} if bridge != "br-int" else {})
    settings = (f'external_ids:{key}="{value}"' for key, value in ids.items())
    host.vsctl("add-port", bridge, name, "--", "set", "Interface", name, *settings)
    return name
