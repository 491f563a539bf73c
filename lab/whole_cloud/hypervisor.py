"""libvirtd and nova-compute on a lab host, which gets a name and system folders of its own for them."""

import uuid
from pathlib import Path

from lab.agent import write_ini
from lab.openstack.venvs import COMPUTE
from lab.openstack.wsgi import PATIENCE
from lab.system import run

_PRIVATE_SYSTEM = Path(__file__).with_name("private_system.sh")
# The distribution builds these for the Python that the lab's environments come from.
_BINDINGS = Path("/usr/lib/python3/dist-packages")
_QEMU_CONF = """\
user = "root"
group = "root"
cgroup_controllers = []
namespaces = []
security_driver = "none"
stdio_handler = "file"
remember_owner = 0
"""
# Other hypervisors connect to migrate a guest. A busy machine must not make one look dead.
_LIBVIRTD_CONF = """\
listen_tls = 0
listen_tcp = 1
auth_tcp = "none"
auth_unix_ro = "none"
auth_unix_rw = "none"
keepalive_interval = -1
listen_addr = "{address}"
host_uuid = "{uuid}"
"""


class Hypervisor:
    """`peers` are all the cloud's hosts. `key` lets them copy disks to each other, as a resize does."""

    def __init__(self, host, peers, key):
        self.host, self.name = host, host.name
        self.directory = host.lab.folder(f"{host.name}/hypervisor")
        self._write_system_files(peers, key)
        start = "unshare", "--mount", "--uts", "sh", _PRIVATE_SYSTEM, self.directory, host.name
        self.libvirtd = host.daemon("libvirtd", *start, "libvirtd", "--listen", "--pid-file=/run/libvirt/pid")
        self.libvirtd.wait_until((self.directory / "run/libvirt-sock").exists, "libvirtd to listen", PATIENCE)
        self._daemon("sshd", "dropbear", "-F", "-E", "-R", "-s", "-p", f"{host.address}:22", "-P", "/var/lib/sshd.pid")
        self.compute = None

    def start_nova(self, sections):
        """`sections` are those that it shares with the controller."""
        config_file = self.directory / "nova.conf"
        helper = {"helper_command": f"privsep-helper --config-file {config_file}"}
        sections["DEFAULT"] |= {
            "host": self.name,
            "my_ip": self.host.address,
            "state_path": "/var/lib/nova",
            "compute_driver": "libvirt.LibvirtDriver",
            "vif_plugging_timeout": PATIENCE,
        }
        sections |= {
            "oslo_concurrency": {"lock_path": "/var/lib/nova/lock"},
            "libvirt": {
                "virt_type": "qemu",
                "cpu_mode": "none",
                "live_migration_scheme": "tcp",
                "live_migration_inbound_addr": self.host.address,
                "snapshot_image_format": "qcow2",
                "wait_soft_reboot_seconds": PATIENCE,
            },
            "os_vif_ovs": {"ovsdb_connection": self.host.ovsdb},
            "nova_sys_admin": helper,
            "vif_plug_ovs_privileged": helper,
        }
        write_ini(config_file, sections)
        env = COMPUTE.env | {"PYTHONPATH": str(self._link_bindings())}
        self.compute = self._daemon("nova-compute", "nova-compute", "--config-file", config_file, env=env)

    def _daemon(self, name, *command, env=None):
        return self.host.daemon(name, "nsenter", f"--target={self.libvirtd.pid}", "--mount", "--uts", *command, env=env)

    def _link_bindings(self):
        """A folder with libvirt's Python modules, and none of the machine's others."""
        folder = self.directory / "python"
        folder.mkdir()
        for module in _BINDINGS.glob("libvirt*"):
            (folder / module.name).symlink_to(module)
        return folder

    def _write_system_files(self, peers, key):
        files = {
            "etc/passwd": "root:x:0:0::/var/lib/root:/bin/sh\nlibvirt-qemu:x:64055:64055::/:/bin/false\n",
            "etc/group": "root:x:0:\nkvm:x:64054:\nlibvirt-qemu:x:64055:\n",
            "etc/hosts": "127.0.0.1 localhost\n" + "".join(f"{each.address} {each.name}\n" for each in peers),
            "etc/libvirt/qemu.conf": _QEMU_CONF,
            "etc/libvirt/libvirtd.conf": _LIBVIRTD_CONF.format(address=self.host.address, uuid=uuid.uuid4()),
            "lib/root/.ssh/config": f"IdentityFile {key.private}\nStrictHostKeyChecking accept-new\n",
            "lib/root/.ssh/authorized_keys": key.public.read_text(),
        }
        for name, text in files.items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / name).write_text(text)
        for name in ("etc/dropbear", "lib/nova/instances"):
            (self.directory / name).mkdir(parents=True)


class SshKey:
    def __init__(self, path):
        self.private, self.public = path, path.with_suffix(".pub")
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", path.name, "-f", path)
