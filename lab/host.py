"""A hypervisor: a network namespace with its own Open vSwitch and, on OVN, its own ovn-controller."""

import os
import uuid

from lab.system import run, sysctl

# "system" is the kernel datapath, which needs the openvswitch module.
DATAPATH = os.environ.get("DOORSTEP_LAB_DATAPATH", "netdev")
# ovn-controller gives each port and network the lowest free zones of the connection tracker.
_ZONES = range(1, 129)
_OPEN_STATES = "udp_first udp_single udp_multiple icmp_first icmp_reply tcp_syn_sent tcp_syn_recv"


class Host:
    def __init__(self, lab, ovn=None):
        self.lab = lab
        self.name = self.namespace = lab.add_namespace("hv")
        sysctl(self.namespace, ipv6__conf__default__disable_ipv6=1)
        self.address = lab.join(self.namespace)
        self.chassis = str(uuid.uuid4())
        self.directory = lab.folder(self.name)
        self.env = {f"{name}_RUNDIR": str(self.directory) for name in ("OVN", "OVS")}
        self.env |= {"OVS_SYSCONFDIR": str(self.directory), "OVN_SYSCONFDIR": str(self.directory)}
        self.ovsdb = f"unix:{self.directory}/db.sock"
        self._start_switch()
        self.controller = self._start_controller(ovn) if ovn else None

    def run(self, *command, env=None, **options):
        return run(*command, namespace=self.namespace, env={**self.env, **(env or {})}, **options)

    def daemon(self, name, *command, env=None, **options):
        env = {**self.env, **(env or {})}
        return self.lab.daemon(f"{self.name}-{name}", *command, namespace=self.namespace, env=env, **options)

    def vsctl(self, *words):
        return self.run("ovs-vsctl", f"--db={self.ovsdb}", "--timeout=100", *words).stdout.strip()

    def ofctl(self, *words):
        return self.run("ovs-ofctl", "-O", "OpenFlow13", *words).stdout

    def add_bridge(self, name, *settings):
        self.vsctl("--may-exist", "add-br", name, "--", "set", "Bridge", name, f"datapath_type={DATAPATH}", *settings)

    def _start_switch(self):
        file = self.directory / "conf.db"
        run("ovsdb-tool", "create", file, "/usr/share/openvswitch/vswitch.ovsschema")
        self.ovsdb_server = self.daemon(
            "ovsdb",
            *("ovsdb-server", file, f"--remote=p{self.ovsdb}", "--pidfile"),
            "--remote=db:Open_vSwitch,Open_vSwitch,manager_options",
        )
        self.ovsdb_server.wait_until((self.directory / "db.sock").exists, "the switch's database")
        self.vsctl("--retry", "--no-wait", "init")
        userspace = ["--disable-system"] if DATAPATH == "netdev" else []
        self.vswitchd = self.daemon("vswitchd", "ovs-vswitchd", self.ovsdb, "--pidfile", *userspace)

    def _start_controller(self, ovn):
        self.add_bridge("br-int", "fail_mode=secure", "other_config:disable-in-band=true")
        settings = {
            "system-id": self.chassis,
            "hostname": self.name,
            "ovn-remote": ovn.sb,
            "ovn-encap-type": "geneve",
            "ovn-encap-ip": self.address,
            "ovn-bridge": "br-int",
            "ovn-bridge-datapath-type": DATAPATH,
        }
        self.vsctl("set", "Open_vSwitch", ".", *(f'external_ids:{k}="{v}"' for k, v in settings.items()))
        if DATAPATH == "netdev":
            self._keep_tracked_connections()
        controller = self.daemon("controller", "ovn-controller", self.ovsdb, "--pidfile")
        ovn.sbctl("wait-until", "Chassis", self.chassis)
        return controller

    def _keep_tracked_connections(self):
        """Open vSwitch 3.1 aborts on a packet whose connection, under OVN's ACLs, has just timed out in its tracker.

        A guest's DHCP and DNS clients send such packets, so here those connections outlast any test.
        """
        record = "--id=@new", "create", "Datapath", "datapath_version=0"
        self.vsctl(*record, "--", "set", "Open_vSwitch", ".", "datapaths:netdev=@new")
        timeouts = [f"{state}=86400" for state in _OPEN_STATES.split()]
        self.vsctl(*(word for zone in _ZONES for word in ("--", "add-zone-tp", "netdev", f"zone={zone}", *timeouts)))
