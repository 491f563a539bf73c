"""A real VM under QEMU's software emulation, with the distribution's kernel.

Its only ways out are a command port and, if it has one, a tap inside a lab guest's namespace.
"""

import json
import shutil
import socket
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from lab.system import ip, sysctl, wait_until
from lab.vm import install

_HERE = Path(__file__).parent
BOOT_SECONDS = 400
# With fixed addresses, QEMU translates a program's code once and not for every process.
_KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 mitigations=off apparmor=0 no_timer_check norandmaps"


class Vlan(NamedTuple):
    id: int
    mac: str
    mtu: int
    up: bool
    # Without the link-local address.
    cidrs: set


def _share(tag, path):
    return "-virtfs", f"local,path={path},mount_tag={tag},security_model=none,readonly=on,multidevs=remap"


def _take_over(guest):
    """Turn a plugged lab guest into a mere cable, and return QEMU's options for a NIC on its end."""
    sysctl(guest.namespace, ipv6__conf__all__disable_ipv6=1, ipv6__conf__default__disable_ipv6=1)
    ip(
        "address flush dev eth0",
        # A bridge keeps for itself the frames that are sent to a member's own MAC.
        "link set eth0 address 02:00:00:00:00:01",
        "tuntap add nic mode tap",
        "link add cable type bridge mcast_snooping 0",
        "link set eth0 master cable up",
        "link set nic master cable up",
        "link set cable up",
        namespace=guest.namespace,
    )
    # Without a virtio header the VM fills in its own checksums, as the userspace datapath needs.
    return (
        *("-netdev", "tap,id=nic,ifname=nic,script=no,downscript=no,vnet_hdr=off"),
        *("-device", f"virtio-net-pci,netdev=nic,mac={guest.mac},romfile="),
    )


class Machine:
    """Boots at once. It replaces `guest` on that guest's port, or has no NIC.

    `files` maps paths in the VM to their text, or to a Path for a symbolic link. With `systemd`
    they must include a unit that runs /etc/lab-commands.py. With `own_clock` its time passes by
    instructions run, so that time-outs inside it do not depend on this machine's speed or load.
    """

    def __init__(
        self,
        lab,
        guest=None,
        files=None,
        systemd=False,
        memory_mib=1024,
        own_clock=False,
        kernel_options="",
        clock_lag=0,
    ):
        install.require()
        name = lab.unique("qemu")
        self.directory = lab.folder(name)
        setup = self._write_setup(files or {}, systemd)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self.directory / "commands"))
            listener.listen()
            listener.settimeout(30)
            self.qemu = lab.daemon(
                name,
                *("qemu-system-x86_64", "-accel", "tcg", "-m", memory_mib),
                *("-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"),
                *("-rtc", time.strftime("base=%Y-%m-%dT%H:%M:%S", time.gmtime(time.time() - clock_lag))),
                *("-kernel", install.KERNEL, "-initrd", install.INITRAMFS),
                *("-append", f"{_KERNEL_OPTIONS} {kernel_options}"),
                # cloud-init recognises OpenStack by this.
                *("-smbios", "type=1,product=OpenStack Nova", "-device", "virtio-rng-pci"),
                *(*_share("machine", "/"), *_share("tree", install.TREE), *_share("setup", setup)),
                *("-chardev", f"socket,id=commands,path={self.directory / 'commands'}"),
                *("-device", "virtio-serial-pci", "-device", "virtserialport,chardev=commands"),
                *(("-icount", "shift=0") if own_clock else ()),
                *(_take_over(guest) if guest else ()),
                namespace=guest.namespace if guest else None,
            )
            try:
                self._port, _ = listener.accept()
            except TimeoutError:
                raise RuntimeError(f"QEMU did not start:\n{self.qemu.output()}") from None
        self._replies = self._port.makefile()
        lab.on_close(self.stop)
        self._reply("the boot", BOOT_SECONDS)

    def _write_setup(self, files, systemd):
        setup = self.directory / "setup"
        for name, content in {"/etc/lab-commands.py": (_HERE / "commands.py").read_text(), **files}.items():
            path = setup / "files" / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                path.symlink_to(content)
            else:
                path.write_text(content)
        shutil.copy(_HERE / "boot.sh", setup)
        if systemd:
            (setup / "systemd").touch()
        return setup

    def _reply(self, what, timeout):
        self._port.settimeout(timeout)
        try:
            line = self._replies.readline()
        except OSError:
            line = ""
        if not line:
            raise RuntimeError(f"the VM did not finish {what}. Its console:\n{self.qemu.output()[-6000:]}")
        return line

    def run(self, *command, check=True, timeout=120, input="", cwd="/"):
        words = [str(word) for word in command]
        request = {"command": words, "input": input, "cwd": str(cwd), "timeout": timeout}
        self._port.sendall(json.dumps(request).encode() + b"\n")
        done = subprocess.CompletedProcess(words, *json.loads(self._reply(" ".join(words), timeout + 30)))
        if check and done.returncode:
            raise RuntimeError(f"in the VM, {' '.join(words)} exited {done.returncode}: {done.stderr}{done.stdout}")
        return done

    def write(self, path, text):
        self.run("sh", "-c", 'cat >"$0.new" && mv "$0.new" "$0"', path, input=text)

    def ip(self, *lines):
        self.run("ip", "-batch", "-", input="\n".join(lines) + "\n")

    def vlans(self):
        """The VM's VLAN interfaces, by name."""
        return {
            link["ifname"]: Vlan(
                link["linkinfo"]["info_data"]["id"],
                link["address"],
                link["mtu"],
                "UP" in link["flags"],
                {f"{a['local']}/{a['prefixlen']}" for a in link["addr_info"] if not a["local"].startswith("fe80")},
            )
            for link in json.loads(self.run("ip", "-json", "-details", "address", "show").stdout)
            if link.get("linkinfo", {}).get("info_kind") == "vlan"
        }

    def succeeds(self, *command):
        return self.run(*command, check=False).returncode == 0

    def wait_until(self, condition, what, timeout=90):
        # Each look costs an emulated process, so look seldom.
        return wait_until(condition, what, timeout, interval=0.25)

    def stop(self):
        self.qemu.stop()
        self._replies.close()
        self._port.close()
