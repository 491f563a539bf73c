"""Unpack a kernel and guest software for the lab's VMs: `python -m lab.vm.install`.

Nothing is installed. The packages are unpacked into a tree that a VM lays over a read-only view of
this machine, so the machine's boot set-up is untouched and cloud-init never runs at its boot.
"""

import fcntl
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CACHE = Path("/var/cache/doorstep-lab/vm")
TREE = CACHE / "tree"
KERNEL = CACHE / "vmlinuz"
INITRAMFS = CACHE / "initramfs"
# The interpreter that the distribution's cloud-init is packaged for.
SYSTEM_PYTHON = "/usr/bin/python3"

_STAMP = CACHE / "contents.json"
_INIT = Path(__file__).with_name("init.sh")
_GUEST_PACKAGES = ["cloud-init", "netplan.io", "network-manager", "systemd", "udev", "dbus", "busybox-static"]
_GUEST_PACKAGES += ["systemd-resolved", "systemd-timesyncd"]
_BOOT_MODULES = ["virtio_pci", "virtio_console", "virtio_net", "virtio_rng", "9pnet_virtio", "9p", "overlay"]
DECOMPRESSORS = {".ko": ["cat"], ".xz": ["xz", "-dc"], ".zst": ["zstd", "-dc"], ".gz": ["gzip", "-dc"]}


def require():
    if not _is_current():
        raise RuntimeError(f"{CACHE} is missing or out of date: run `python -m lab.vm.install` as root")


def _recipe():
    release = platform.freedesktop_os_release()
    return {
        "version": 2,
        "system": [release["ID"], release.get("VERSION_ID")],
        "packages": _GUEST_PACKAGES,
        "modules": _BOOT_MODULES,
        "init": _INIT.read_text(),
    }


def _is_current():
    return _STAMP.exists() and _STAMP.read_text() == json.dumps(_recipe())


def _output(*command, **options):
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, env={**os.environ, "LC_ALL": "C"}, **options)
    if done.returncode:
        sys.exit(f"{' '.join(words)} exited {done.returncode}: {done.stderr.decode(errors='replace')}")
    return done.stdout


def _kernel_packages(name):
    """The package and the parts of the kernel that it leads to, without firmware or boot loaders."""
    depends = _output("apt-cache", "depends", "--important", name).decode()
    parts = re.findall(r"Depends: (linux-(?:image|binary|modules)-\S+)", depends)
    return {name}.union(*map(_kernel_packages, parts))


def _packages():
    plan = _output("apt-get", "install", "--simulate", "--no-install-recommends", *_GUEST_PACKAGES).decode()
    is_ubuntu = platform.freedesktop_os_release()["ID"] == "ubuntu"
    kernel = _kernel_packages("linux-image-virtual" if is_ubuntu else "linux-image-amd64")
    return sorted({*_GUEST_PACKAGES, *re.findall(r"^Inst (\S+)", plan, re.MULTILINE), *kernel})


def _unpack(packages, scratch):
    # A real /lib in the tree would hide the machine's link to /usr/lib.
    for name in ("bin", "sbin", "lib", "lib64"):
        (TREE / "usr" / name).mkdir(parents=True)
        (TREE / name).symlink_to(f"usr/{name}")
    _output("apt-get", "download", *packages, cwd=scratch)
    for package in sorted(scratch.glob("*.deb")):
        archive = _output("dpkg-deb", "--fsys-tarfile", package)
        _output("tar", "-x", "--keep-directory-symlink", "-C", TREE, input=archive)
    # Compiling under emulation would cost every boot many seconds.
    _output(SYSTEM_PYTHON, "-m", "compileall", "-q", TREE / "usr/lib/python3", TREE / "usr/share/netplan")
    # netplan finds its library through this cache. The loader finds the machine's own without it.
    _output("ldconfig", "-r", TREE)


def _build_initramfs(version, folder):
    (folder / "modules").mkdir(parents=True)
    shutil.copy(TREE / "bin/busybox", folder / "busybox")
    shutil.copy(_INIT, folder / "init")
    (folder / "init").chmod(0o755)
    needed = _output("modprobe", "-d", TREE, "-S", version, "--show-depends", "-a", *_BOOT_MODULES).decode()
    for number, file in enumerate(dict.fromkeys(re.findall(r"^insmod (\S+)", needed, re.MULTILINE))):
        module = _output(*DECOMPRESSORS[Path(file).suffix], file)
        (folder / "modules" / f"{number:02}.ko").write_bytes(module)
    names = "\n".join(str(path.relative_to(folder)) for path in sorted(folder.rglob("*")))
    INITRAMFS.write_bytes(_output("cpio", "-o", "-H", "newc", input=names.encode(), cwd=folder))


def main():
    if _is_current():
        return
    if os.geteuid():
        sys.exit(f"only root can fill {CACHE}")
    if platform.machine() != "x86_64":
        sys.exit(f"the lab's VMs run this machine's own programs, so it must be x86_64, not {platform.machine()}")
    for program in ("qemu-system-x86_64", "cpio", "depmod"):
        if not shutil.which(program):
            sys.exit(f"{program} is missing: install the packages in lab/packages.txt")
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock, tempfile.TemporaryDirectory() as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _is_current():
            return
        print(f"Unpacking a kernel, {', '.join(_GUEST_PACKAGES)} into {CACHE}", flush=True)
        _STAMP.unlink(missing_ok=True)
        shutil.rmtree(TREE, ignore_errors=True)
        _unpack(_packages(), Path(scratch))
        (image,) = (TREE / "boot").glob("vmlinuz-*")
        version = image.name.removeprefix("vmlinuz-")
        shutil.copy(image, KERNEL)
        _output("depmod", "-b", TREE, version)
        _build_initramfs(version, Path(scratch, "initramfs"))
        _STAMP.write_text(json.dumps(_recipe()))


if __name__ == "__main__":
    main()
