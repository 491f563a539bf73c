"""A Debian 13 hypervisor that boots with systemd, and runs Debian's own Open vSwitch, OVN and stock agent."""

import uuid
from pathlib import Path

from lab.agent import SECRET, write_ini
from lab.deploy.roots import ENV, HOST
from lab.system import ip, run, sysctl, wait_until

STOCK = "neutron-ovn-metadata-agent"
STOCK_FILE = "/etc/neutron/neutron_ovn_metadata_agent.ini"
_BOOT = Path(__file__).with_name("boot.sh")
# These would only cost time, or reach for the machine.
_MASKED = (
    *("apt-daily.timer", "apt-daily-upgrade.timer", "dpkg-db-backup.timer", "fstrim.timer", "logrotate.timer"),
    *("console-getty.service", "systemd-binfmt.service", "systemd-modules-load.service", "systemd-sysctl.service"),
    *("systemd-pstore.service", "netavark-dhcp-proxy.service"),
)
_FILES = {
    # The hosts use the userspace datapath, and must load nothing into the machine's kernel.
    "usr/local/sbin/modprobe": "#!/bin/sh\n",
    "etc/systemd/journald.conf.d/lab.conf": "[Journal]\nReadKMsg=no\nAudit=no\nStorage=persistent\n",
    # The machine may give its cgroup controllers to no one.
    "etc/containers/containers.conf": "[containers]\npids_limit = 0\ndefault_sysctls = []\n",
}
_NOISE = "GET /|conmon|podman.[0-9]|libpod|overlay|sshd|sudo|ansible-|logind|[Ss]ession|user@|Reload"
_JOURNAL = f"journalctl --no-hostname | grep -Ev '{_NOISE}' | tail -n 40"
_OPTIONS = "--net", "--pid", "--mount", "--uts", "--ipc", "--cgroup"


class BootedHost:
    """It has the parts of `lab.host.Host` that guests and clouds use. With no `southbound`, it is plain OVS."""

    def __init__(self, site, southbound=None, nova=None):
        self.lab, self._site = site.lab, site
        self.name = self.namespace = self._new_namespace()
        self.address = self.lab.join(self.namespace)
        self.chassis = str(uuid.uuid4())
        self._folder = site.work / "hosts" / self.name
        self._southbound, self._boots = southbound, 0
        for name in ("root", "upper", "work", "containers"):
            (self._folder / name).mkdir(parents=True)
        self._furnish(nova)
        self._power_on()

    def run(self, *command, timeout=300, **options):
        enter = "nsenter", f"--target={self._init}", *_OPTIONS, "env", "-i", *(f"{k}={v}" for k, v in ENV.items())
        return run(*enter, *command, timeout=timeout, **options)

    def shell(self, script, **options):
        return self.run("sh", "-ec", script, **options).stdout.strip()

    def vsctl(self, *words):
        return self.run("ovs-vsctl", "--timeout=100", *words).stdout.strip()

    def is_active(self, unit):
        return self.run("systemctl", "is-active", unit, check=False).returncode == 0

    def set_up_switch(self):
        self._wait_for_boot()
        if not self._southbound:
            self.vsctl("add-br", "br-int", "--", "set", "Bridge", "br-int", "datapath_type=netdev")
        else:
            settings = {
                "hostname": self.name,
                "ovn-remote": self._southbound,
                "ovn-encap-type": "geneve",
                "ovn-encap-ip": self.address,
                "ovn-bridge-datapath-type": "netdev",
            }
            self.vsctl("set", "Open_vSwitch", ".", *(f'external_ids:{k}="{v}"' for k, v in settings.items()))
            self.vsctl("wait-until", "Bridge", "br-int", "datapath_type=netdev")
            self.run("systemctl", "enable", "--now", STOCK)

    def reboot(self, *guests):
        """Only the disk, the management cable and the guests' taps last."""
        self.power_off()
        old, self.namespace = self.namespace, self._new_namespace()
        cables = "mgmt", *(guest.tap for guest in guests)
        ip(*(f"link set {name} netns {self.namespace}" for name in cables), namespace=old)
        self.lab.remove_namespace(old)
        lines = (f"link set {name} up" for name in cables)
        ip(*lines, f"address add {self.address}/24 dev mgmt", namespace=self.namespace)
        self._power_on()
        self._wait_for_boot()

    def power_off(self):
        self.run("systemctl", "poweroff", "--no-block", check=False)
        self._daemon.process.wait(300)

    def journal(self):
        return self.run("sh", "-c", _JOURNAL, check=False).stdout

    def _new_namespace(self):
        name = self.lab.add_namespace("hv")
        sysctl(name, ipv6__conf__default__disable_ipv6=1)
        return name

    def _furnish(self, nova):
        disk = self._folder / "upper"
        own = {
            "etc/hostname": self.name,
            "etc/hosts": f"127.0.0.1 localhost\n{self.address} {self.name}\n",
            "etc/resolv.conf": "",
            "etc/machine-id": uuid.uuid4().hex,
            "etc/openvswitch/system-id.conf": self.chassis,
            "root/.ssh/authorized_keys": self._site.public_key,
        }
        for name, content in (_FILES | own).items():
            (disk / name).parent.mkdir(parents=True, exist_ok=True)
            (disk / name).write_text(content)
            (disk / name).chmod(0o755 if content.startswith("#!") else 0o644)
        units = disk / "etc/systemd/system"
        (units / "multi-user.target.wants").mkdir(parents=True)
        for unit in (*_MASKED, *(() if self._southbound else ("ovn-controller.service",))):
            (units / unit).symlink_to("/dev/null")
        # In an overlay, this device hides a file. The stock agent must wait until the switch is set up.
        run("mknod", units / f"multi-user.target.wants/{STOCK}.service", "c", "0", "0")
        if self._southbound:
            stock_file = disk / STOCK_FILE.lstrip("/")
            stock_file.parent.mkdir()
            options = {"nova_metadata_host": nova.address, "nova_metadata_port": nova.port}
            sections = {
                "DEFAULT": {**options, "metadata_proxy_shared_secret": SECRET, "metadata_workers": 0},
                "ovs": {"ovsdb_connection": "unix:/run/openvswitch/db.sock"},
                "ovn": {"ovn_sb_connection": self._southbound},
            }
            write_ini(stock_file, sections)

    def _power_on(self):
        self._boots += 1
        cgroup = self._site.cgroup / f"{self.name}-{self._boots}"
        cgroup.mkdir()
        self._daemon = self.lab.daemon(
            self.name,
            *("sh", "-ec", 'echo $$ >"$0/cgroup.procs"; exec "$@"', cgroup),
            *("setpriv", "--bounding-set=-sys_module,-sys_time,-sys_rawio,-wake_alarm"),
            *("unshare", *_OPTIONS[1:], "--fork", "--kill-child"),
            *("sh", _BOOT, HOST.path, self._folder, self._site.work, self.name),
            namespace=self.namespace,
        )

        def systemd():
            children = run("pgrep", "--parent", self._daemon.pid, "--exact", "systemd", check=False).stdout
            return children.strip()

        self._init = self._daemon.wait_until(systemd, "systemd to start")

    def _wait_for_boot(self):
        def has_booted():
            return self.run("systemctl", "is-system-running", check=False).stdout.strip() in ("running", "degraded")

        wait_until(has_booted, f"{self.name} to boot", 300, interval=0.3)
