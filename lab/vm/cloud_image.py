"""A VM that boots as a cloud image does: systemd, then cloud-init, netplan and systemd-networkd."""

import json
from pathlib import Path

from lab.vm import install
from lab.vm.machine import BOOT_SECONDS, Machine

_UNITS = "/etc/systemd/system"
_CLOUD_CONFIG = {
    "datasource_list": ["OpenStack"],
    "cloud_init_modules": ["set_hostname"],
    "cloud_final_modules": ["runcmd", "scripts_user"],
    "system_info": {"distro": "debian", "network": {"renderers": ["netplan"]}},
}
# The lab machine's own services stay out, since only these are wanted.
_TARGET = """[Unit]
Requires=basic.target
Wants=lab-commands.service dbus.service systemd-networkd.service systemd-networkd-wait-online.service
"""
# The last two are cloud-init.service as later versions have it.
_CLOUD_INIT_UNITS = """Wants=cloud-init-local.service cloud-config.service cloud-final.service cloud-init.service
Wants=cloud-init-network.service cloud-init-main.service
"""
_COMMANDS = """[Unit]
DefaultDependencies=no
[Service]
ExecStart=/usr/bin/python3 -IS /etc/lab-commands.py
"""
_ONLY_NICS = """[Service]
ExecStart=
ExecStart=udevadm trigger --action=add --subsystem-match=net
"""
# Slow under emulation, and of no use to a guest that lives for minutes.
_MASKED = """
    ldconfig.service netplan-ovs-cleanup.service ovsdb-server.service timers.target
    systemd-binfmt.service systemd-firstboot.service systemd-hwdb-update.service systemd-timesyncd.service
    systemd-journal-catalog-update.service systemd-journal-flush.service systemd-random-seed.service
    systemd-tmpfiles-setup.service systemd-tmpfiles-setup-dev.service systemd-update-utmp.service
    systemd-update-done.service systemd-modules-load.service kmod-static-nodes.service modprobe@.service
    dev-hugepages.mount dev-mqueue.mount sys-kernel-debug.mount sys-kernel-tracing.mount
    ssh.service sshd.service
"""


def _systemd_files(target):
    return {
        f"{_UNITS}/lab.target": target,
        f"{_UNITS}/default.target": Path("lab.target"),
        f"{_UNITS}/lab-commands.service": _COMMANDS,
        f"{_UNITS}/systemd-udev-trigger.service.d/lab.conf": _ONLY_NICS,
        **{f"{_UNITS}/{unit}": Path("/dev/null") for unit in _MASKED.split()},
    }


def boot_without_cloud_init(lab, guest):
    """Replace a plugged guest with a VM whose NIC systemd-networkd sets up, with its defaults."""
    network = {"/etc/systemd/network/nic.network": "[Match]\nType=ether\n[Network]\nDHCP=yes\n"}
    return Machine(lab, guest, _systemd_files(_TARGET) | network, systemd=True)


def boot(lab, guest, with_clients=False):
    """Replace a plugged guest with a VM, and return it once cloud-init has finished.

    `with_clients` runs the stock resolver and time client too, and starts the VM with a clock that is an hour slow.
    """
    files = {
        "/etc/cloud/cloud.cfg": json.dumps(_CLOUD_CONFIG),
        # Newer cloud-init starts its stages with nc, a name that only installing the package would make.
        "/usr/local/bin/nc": Path("/usr/bin/nc.openbsd"),
        **_systemd_files(_TARGET + _CLOUD_INIT_UNITS),
    }
    # This stage has nothing to do. But where one process runs all the stages, it waits for each to be started.
    if not (install.TREE / "usr/lib/systemd/system/cloud-init-main.service").exists():
        files[f"{_UNITS}/cloud-config.service"] = Path("/dev/null")
    if with_clients:
        del files[f"{_UNITS}/systemd-timesyncd.service"]
        files[f"{_UNITS}/lab.target"] += "Wants=systemd-resolved.service systemd-timesyncd.service\n"
        files["/etc/resolv.conf"] = Path("/run/systemd/resolve/stub-resolv.conf")
        files["/etc/nsswitch.conf"] = "passwd: files\ngroup: files\nshadow: files\nhosts: files dns\n"
    machine = Machine(lab, guest, files, systemd=True, clock_lag=3600 * with_clients)
    wait = "until [ -e /run/cloud-init/result.json ]; do sleep 2; done; cat /run/cloud-init/result.json"
    done = machine.run("sh", "-c", wait, timeout=BOOT_SECONDS, check=False)
    if done.returncode or json.loads(done.stdout)["v1"]["errors"]:
        raise RuntimeError(f"cloud-init failed: {done.stdout}\n{journal(machine)}")
    return machine


def journal(machine):
    return machine.run("journalctl", "--no-pager", "-o", "short-monotonic", "-n", 80, check=False).stdout
