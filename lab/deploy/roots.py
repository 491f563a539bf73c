"""The Debian 13 file systems of the hosts, and of the operator's workstation. Making one needs the package mirror."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

from lab.openstack.venvs import CACHE
from lab.platforms import debian13

FOLDER = CACHE / "deploy"
ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root", "LC_ALL": "C.UTF-8"}
_ENTER = """
root=$1 work=$2
shift 2
mount --bind "$root" "$root"
for folder in dev proc sys; do mount --rbind "/$folder" "$root/$folder"; done
for folder in run tmp; do mount -t tmpfs tmpfs "$root/$folder"; done
[ -z "$work" ] || mount --bind "$work" "$root/srv"
cd "$root"
pivot_root . .
umount --lazy .
cd /srv
exec "$@"
"""
_INSTALL = """
printf '#!/bin/sh\\nexit 101\\n' >/usr/sbin/policy-rc.d
chmod +x /usr/sbin/policy-rc.d
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
apt-get clean
rm /usr/sbin/policy-rc.d
"""


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


class Root:
    """Its folder is named after all that goes into it, so a stale one is never used."""

    def __init__(self, name, packages=(), on=None):
        self._packages, self._below = " ".join(packages).split(), on
        recipe = (on.path.name, self._packages, _INSTALL) if on else Path(debian13.__file__).read_text()
        self.path = FOLDER / f"{name}-{_digest(recipe)}"

    def make(self):
        FOLDER.mkdir(parents=True, exist_ok=True)
        with open(self.path.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self.path.exists():
                self._install() if self._below else debian13.bootstrap(self.path)
            debian13.lend_settings(self.path)

    def command(self, work, *words):
        """This runs the words inside, with the folder `work` as /srv."""
        return _inside(self.path, work, *words)

    def _install(self):
        self._below.make()
        print(f"Installing into {self.path}: {' '.join(self._packages)}", flush=True)
        draft = self.path.with_suffix(".new")
        subprocess.run(["rm", "-rf", "--one-file-system", draft], check=True)
        subprocess.run(["cp", "-a", self._below.path, draft], check=True)
        # No maintainer script may leave a process behind.
        own_processes = "unshare", "--pid", "--fork", "--mount-proc"
        command = _inside(draft, "", *own_processes, "sh", "-ec", _INSTALL, "install", *self._packages)
        done = subprocess.run(command, env=ENV, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"apt failed in {draft}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
        debian13.lend_settings(draft)
        draft.rename(self.path)


def _inside(root, work, *words):
    return ["unshare", "--mount", "sh", "-ec", _ENTER, "enter", *map(os.fspath, (root, work, *words))]


BASE = Root("base")
# The hosts reach no mirror, so they already have what Doorstep's package depends on.
HOST = Root(
    "host",
    [
        "systemd systemd-sysv dbus openssh-server sudo logrotate iproute2 iptables python3-apt python3-venv",
        "openvswitch-switch ovn-host neutron-ovn-metadata-agent haproxy podman crun",
        "python3-aiohttp python3-msgspec python3-openvswitch python3-oslo.config python3-prometheus-client",
        "python3-dnspython python3-jinja2 python3-uvloop",
        "python3-cachetools python3-cryptography python3-jwt python3-keystoneauth1",
    ],
    on=BASE,
)
WORKSTATION = Root(
    "workstation",
    [
        "git dpkg-dev debhelper dh-python pybuild-plugin-pyproject python3-hatchling python3-argparse-manpage",
        "python3-shtab lintian python3-pip ansible-core ansible-lint openssh-client podman crun",
    ],
    on=BASE,
)
