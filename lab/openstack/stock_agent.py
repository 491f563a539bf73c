"""Neutron's own metadata agent for OVN on a lab host, as the peer in benchmarks. It needs no server."""

from lab.agent import SECRET, write_ini
from lab.openstack.venvs import NEUTRON
from lab.system import kill, processes_in, run

PROGRAMS = {
    "neutron-ovn-agent": "neutron:ovn-neutron-agent-id",
    "neutron-ovn-metadata-agent": "neutron:ovn-metadata-id",
}


class StockAgent:
    """`nova` is anything with `address` and `port`.

    Run one at a time in a seal: each removes every ovnmeta-* namespace that it does not need itself.
    """

    def __init__(self, host, nova, ovn, workers=0, program="neutron-ovn-agent", wait=True, root_helper="env"):
        self.host = host
        self.directory = host.lab.folder(f"{host.name}/stock-agent")
        self.config_file = self.directory / "agent.ini"
        sections = {
            "DEFAULT": {
                "state_path": self.directory,
                "nova_metadata_host": nova.address,
                "nova_metadata_port": nova.port,
                "metadata_proxy_shared_secret": SECRET,
                "metadata_workers": workers,
            },
            "agent": {"extensions": "metadata", "root_helper": root_helper},
            "oslo_concurrency": {"lock_path": self.directory / "lock"},
            "ovs": {"ovsdb_connection": host.ovsdb},
            "ovn": {"ovn_nb_connection": ovn.nb, "ovn_sb_connection": ovn.sb},
        }
        write_ini(self.config_file, sections)
        self.daemon = host.daemon(
            "stock-agent", NEUTRON.program(program), "--config-file", self.config_file, env=NEUTRON.env
        )
        host.lab.on_close(self.stop)
        if not wait:
            return

        def is_registered():
            return PROGRAMS[program] in ovn.sbctl("get", "Chassis_Private", host.chassis, "external_ids")

        self.daemon.wait_until(is_registered, f"{program} to register", 180)
        self.daemon.wait_until((self.directory / "metadata_proxy").exists, f"{program} to listen", 180)

    @staticmethod
    def namespaces():
        """One for each network that it serves, each with an HAProxy."""
        return [name for name in run("ip", "netns", "list").stdout.split() if name.startswith("ovnmeta-")]

    def stop(self):
        """Also ends the proxies, which would outlive the agent."""
        self.daemon.stop()
        for name in self.namespaces():
            for pid in processes_in(name):
                kill(pid)
            run("ip", "netns", "delete", name)
