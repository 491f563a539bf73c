"""A VM that boots as a cloud image does: systemd, then cloud-init, netplan and systemd-networkd."""

import json
from pathlib import Path

from lab.vm.machine import BOOT_SECONDS, Machine

_UNITS = "/etc/systemd/system"
_CLOUD_INIT = [
    "cloud-init-local.service",
    "cloud-init.service",
    "cloud-final.service",
    "cloud-config.service",
]
_CLOUD_CONFIG = {
    "datasource_list": ["OpenStack"],
    "cloud_init_modules": ["write_files", "set_hostname"],
    "cloud_config_modules": ["runcmd"],
    "cloud_final_modules": ["scripts_user"],
    "system_info": {"distro": "debian", "network": {"renderers": ["netplan"]}},
}
# The lab machine's own services stay out, since only these are wanted.
_TARGET = f"""[Unit]
Requires=basic.target
Wants=lab-commands.service dbus.service systemd-networkd.service {" ".join(_CLOUD_INIT)}
Wants=cloud-init-network.service cloud-init-main.service
"""
_COMMANDS = """[Unit]
DefaultDependencies=no
[Service]
ExecStart=/usr/bin/python3 -IS /etc/lab-commands.py
"""
# Slow under emulation, and of no use to a guest that lives for minutes.
_MASKED = [
    *("ldconfig.service", "systemd-hwdb-update.service", "systemd-journal-catalog-update.service"),
    *("systemd-binfmt.service", "systemd-timesyncd.service", "systemd-firstboot.service", "timers.target"),
]


def boot(lab, guest):
    """Replace a plugged guest with a VM, and return it once cloud-init has finished."""
    files = {
        "/etc/cloud/cloud.cfg": json.dumps(_CLOUD_CONFIG),
        f"{_UNITS}/lab.target": _TARGET,
        f"{_UNITS}/default.target": Path("lab.target"),
        f"{_UNITS}/lab-commands.service": _COMMANDS,
        f"{_UNITS}/network-online.target.wants/systemd-networkd-wait-online.service": Path(
            "/usr/lib/systemd/system/systemd-networkd-wait-online.service"
        ),
        **{f"{_UNITS}/{unit}": Path("/dev/null") for unit in _MASKED},
    }
    machine = Machine(lab, guest, files, systemd=True)
    wait = "until [ -e /run/cloud-init/result.json ]; do sleep 1; done; cat /run/cloud-init/result.json"
    done = machine.run("sh", "-c", wait, timeout=BOOT_SECONDS, check=False)
    if done.returncode or json.loads(done.stdout)["v1"]["errors"]:
        raise RuntimeError(f"cloud-init failed: {done.stdout}\n{journal(machine)}")
    return machine


def journal(machine):
    return machine.run("journalctl", "--no-pager", "-o", "short-monotonic", "-n", 150, check=False).stdout
