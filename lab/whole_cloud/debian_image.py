"""Build a Debian 13 image with the packages of Debian's own cloud images, none of them configured by the lab.

This needs the package mirror, so it runs outside the seal. It does nothing when the image is there.
"""

import shutil
import subprocess

from lab.openstack.venvs import CACHE
from lab.platforms import debian13
from lab.whole_cloud.image import KERNEL_OPTIONS

_FOLDER = CACHE / "debian-image"
_PACKAGES = (
    *("linux-image-cloud-amd64", "systemd-sysv", "udev", "dbus", "e2fsprogs", "openssh-server", "sudo"),
    *("cloud-init", "netplan.io", "systemd-resolved", "systemd-timesyncd"),
)


def add_to(control):
    """Give Glance the image, and return its ID."""
    parts = {
        "kernel_id": control.add_image("debian-kernel", _FOLDER / "vmlinuz", "aki", "aki"),
        "ramdisk_id": control.add_image("debian-initramfs", _FOLDER / "initrd.img", "ari", "ari"),
        # The userspace datapath does not fill in offloaded checksums.
        "os_command_line": f"root=/dev/vda rw virtio_net.csum=0 virtio_net.gso=0 {KERNEL_OPTIONS}",
    }
    return control.add_image("debian", _FOLDER / "disk", "raw", "bare", **parts)


def main():
    if (_FOLDER / "disk").exists():
        return
    shutil.rmtree(_FOLDER, ignore_errors=True)
    _FOLDER.mkdir(parents=True)
    debian13.bootstrap(root := _FOLDER / "root", _PACKAGES)
    for name in ("vmlinuz", "initrd.img"):
        shutil.move((root / name).resolve(), _FOLDER / name)
    # These are the lab machine's own, such as its proxy.
    for name in ("etc/apt/apt.conf.d/99mmdebstrap", "etc/hostname"):
        (root / name).unlink(missing_ok=True)
    (root / "etc/apt/sources.list").write_text("deb [trusted=yes] http://mirror.example.org/ ./\n")
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", root, _FOLDER / "draft", "640M"], check=True)
    shutil.rmtree(root)
    (_FOLDER / "draft").rename(_FOLDER / "disk")


if __name__ == "__main__":
    main()
