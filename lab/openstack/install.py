"""Install OpenStack's programs in environments of their own: `python -m lab.openstack.install [NAME...]`.

This needs the package index, so it runs outside the seal. It does nothing when all is in place.
"""

import fcntl
import hashlib
import subprocess
import sys
from pathlib import Path

from lab.openstack.venvs import (
    ANSIBLE,
    CACHE,
    CHECKOUT,
    CLOUDBASE_INIT,
    COMPUTE,
    HEAT,
    KEYSTONE,
    NEUTRON,
    NOVA,
    TEMPEST,
)

UV = Path(sys.executable).with_name("uv")


def uv(*words):
    subprocess.run([UV, *map(str, words)], check=True)


def _unless_done(stamp, source, action):
    """Run `action` unless it has already run for this content of the file `source`."""
    digest = hashlib.sha256(source.read_bytes()).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        action()
        stamp.write_text(digest)


def _install_pinned(venv):
    print(f"Installing {venv.name} into {venv.path}", flush=True)
    if not venv.program("python").exists():
        uv("venv", "--quiet", "--clear", "--python", sys.executable, venv.path)
    # Ansible brings thousands of modules that are never run.
    compiled = () if venv is ANSIBLE else ("--compile-bytecode",)
    uv("pip", "install", "--quiet", *compiled, "--python", venv.path, "-r", venv.pins)


def _install_checkout():
    # This registers the entry points. The code always comes from the checkout that runs the lab.
    uv("pip", "install", "--quiet", "--no-deps", "--reinstall", "--python", NEUTRON.path, "-e", CHECKOUT)


def main(names):
    """Install the environments with these names, or those that the tests need."""
    venvs = [venv for venv in (NOVA, NEUTRON, CLOUDBASE_INIT) if venv.name in names or not names]
    venvs += [venv for venv in (KEYSTONE, COMPUTE, TEMPEST, ANSIBLE, HEAT) if venv.name in names]
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "install.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for venv in venvs:
            _unless_done(venv.path / "pins.done", venv.pins, lambda venv=venv: _install_pinned(venv))
        if NEUTRON in venvs:
            _unless_done(NEUTRON.path / "doorstep.done", CHECKOUT / "pyproject.toml", _install_checkout)


if __name__ == "__main__":
    main(sys.argv[1:])
