"""Run a task of `./run` on Debian 13: `python -m lab.platforms.debian13 TASK [ARGUMENTS]`.

The root is bootstrapped once, from the mirror that this machine uses. It shares the machine's kernel, and
sees the checkout at one fixed path, so it serves any checkout. Its mounts end with the task.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from lab.openstack.venvs import CACHE, CHECKOUT

_SUITE = "trixie"
_ROOT = CACHE / "debian13"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# With these, apt and pip in the root reach what they reach on the machine.
_BORROWED = ("etc/hosts", "etc/resolv.conf", "etc/pip.conf", "etc/uv/uv.toml", "etc/ssl/certs/ca-certificates.crt")
# The root keeps a .venv of its own, which covers the checkout's. The seal needs a / that is a mount, so no chroot.
_ENTER = """
root=$1 checkout=$2
shift 2
mount --bind "$root" "$root"
for folder in dev proc sys; do mount --rbind "/$folder" "$root/$folder"; done
mkdir -p "$root/srv/doorstep" "$root/srv/venv" "$checkout/.venv"
mount --bind "$checkout" "$root/srv/doorstep"
mount --bind "$root/srv/venv" "$root/srv/doorstep/.venv"
cd "$root"
pivot_root . .
umount --lazy .
cd /srv/doorstep
exec ./run "$@"
"""


def _output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _mirror(label):
    """Return the address of the machine's first apt source with this label, or None."""
    addresses = _output("apt-get", "indextargets", "--format", "$(REPO_URI)", f"Label: {label}").split()
    return addresses[0] if addresses else None


def _sources():
    if chosen := os.environ.get("DOORSTEP_LAB_DEBIAN_MIRROR"):
        return [f"deb {chosen} {_SUITE} main"]
    if not _mirror("Debian"):
        subprocess.run(["apt-get", "update", "-qq"], check=False)
    mirrors = {_SUITE: _mirror("Debian"), f"{_SUITE}-security": _mirror("Debian-Security")}
    if not mirrors[_SUITE]:
        sys.exit("apt has no Debian mirror here: name one in DOORSTEP_LAB_DEBIAN_MIRROR")
    return [f"deb {address} {suite} main" for suite, address in mirrors.items() if address]


def bootstrap(root, packages=()):
    print(f"Bootstrapping Debian 13 into {root}", flush=True)
    draft = root.with_suffix(".new")
    if draft.exists():
        subprocess.run(["rm", "-rf", "--one-file-system", draft], check=True)
    # These hold the machine's proxy, if it has one.
    settings = _output("apt-config", "dump", "--no-empty", "Acquire").splitlines()
    with tempfile.NamedTemporaryFile("w") as options:
        options.write("".join(f"{line}\n" for line in settings if "::IndexTargets" not in line))
        options.flush()
        command = (
            *("unshare", "--mount", "mmdebstrap", "--quiet", "--mode=root", "--variant=minbase"),
            *(f"--keyring={_KEYRING}", f"--aptopt={options.name}", "--dpkgopt=force-unsafe-io"),
            f"--include={','.join(('ca-certificates', 'mount', 'netbase', 'procps', *packages))}",
        )
        subprocess.run([*command, _SUITE, draft, *_sources()], check=True)
    draft.rename(root)


def lend_settings(root):
    for name in _BORROWED:
        if Path("/", name).exists():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).unlink(missing_ok=True)
            shutil.copy(Path("/", name), root / name)


def main(task):
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "debian13.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _ROOT.exists():
            bootstrap(_ROOT)
        lend_settings(_ROOT)
    # These name places on the machine, which the root does not have.
    env = {name: value for name, value in os.environ.items() if name not in ("TMPDIR", "DOORSTEP_LAB_CACHE")}
    env |= {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root", "LC_ALL": "C.UTF-8"}
    os.execvpe("unshare", ["unshare", "--mount", "sh", "-ec", _ENTER, "enter", _ROOT, CHECKOUT, *task], env)


if __name__ == "__main__":
    main(sys.argv[1:])
