"""The guest image: the distribution's kernel, and a root in memory with busybox, dropbear, bash, curl and ip.

It is put together for each cloud, from the packages on this machine, so it is never stale.
"""

import lzma
import re
import shutil
from pathlib import Path

from lab.system import run
from lab.vm import install

_OWN_FILES = Path(__file__).with_name("guest")
# Tempest's tests need more of bash and ip than busybox has.
_PROGRAMS = ("dropbear", "bash", "curl", "ip")
_MODULES = ("virtio_pci", "virtio_net", "virtio_rng", "button", "evdev", "8021q")
# With fixed addresses, QEMU translates a program's code once and not for every process.
KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 mitigations=off apparmor=0 no_timer_check norandmaps cryptomgr.notests"
_XZ = b"\xfd7zXZ\0"


def build(folder):
    """Return the kernel, the initramfs and a blank disk, which Nova wants and the guest ignores."""
    install.require()
    kernel, initramfs, disk, root = (folder / name for name in ("kernel", "initramfs", "disk", "root"))
    kernel.write_bytes(_unpacked(install.KERNEL.read_bytes()))
    disk.write_bytes(bytes(2**20))
    _fill(root)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    run("cpio", "--create", "--format=newc", "--owner=0:0", "-O", initramfs, input=names, cwd=root)
    shutil.rmtree(root)
    return kernel, initramfs, disk


def _unpacked(kernel):
    """Unpacking XZ under emulation would take each boot several seconds. QEMU can start the bare kernel."""
    setup_size = (kernel[0x1F1] + 1) * 512
    payload = kernel[setup_size + int.from_bytes(kernel[0x248:0x24C], "little") :]
    return lzma.LZMADecompressor().decompress(payload) if payload.startswith(_XZ) else kernel


def _fill(root):
    for name in ("bin", "dev", "proc", "sys", "run", "tmp", "root/.ssh", "etc/dropbear", "modules"):
        (root / name).mkdir(parents=True)
    for file in _OWN_FILES.iterdir():
        shutil.copyfile(file, root / file.stem)
        (root / file.stem).chmod(0o755)
    shutil.copy(install.TREE / "bin/busybox", root / "bin")
    for program in map(shutil.which, _PROGRAMS):
        shutil.copy(program, root / "bin")
        for library in re.findall(r"(/\S+) \(0x", run("ldd", program).stdout):
            copy = root / library.lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, copy)
    (version,) = (path.name for path in (install.TREE / "lib/modules").iterdir())
    needed = run("modprobe", "-d", install.TREE, "-S", version, "--show-depends", "-a", *_MODULES).stdout
    for number, file in enumerate(map(Path, dict.fromkeys(re.findall(r"^insmod (\S+)", needed, re.MULTILINE)))):
        module = run(*install.DECOMPRESSORS[file.suffix], file, text=False).stdout
        (root / "modules" / f"{number:02}-{file.name.partition('.')[0]}.ko").write_bytes(module)
