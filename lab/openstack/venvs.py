"""Where Nova and Neutron are installed, and the environment that their programs run in."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
CACHE = Path(os.environ.get("DOORSTEP_LAB_CACHE", "/var/cache/doorstep-lab"))
# Modules that run under Nova's or Neutron's Python, not the lab's.
INSIDE = HERE / "inside"


class Venv:
    def __init__(self, name):
        self.name = name
        self.path = CACHE / name
        self.pins = HERE / f"{name}-pins.txt"

    def program(self, name):
        return self.path / "bin" / name

    @property
    def env(self):
        if not self.program("python").exists():
            raise RuntimeError(f"{self.name} is not installed: run python -m lab.openstack.install")
        return {
            # privsep finds its helper through PATH.
            "PATH": f"{self.path}/bin:{os.environ['PATH']}",
            "PYTHONPATH": f"{CHECKOUT}/src:{INSIDE}",
            "PYTHONWARNINGS": "ignore",
        }

    def cached(self, what, build):
        """A folder that `build(folder)` fills once for these pins. Copy it; do not change it."""
        folder = self.path / f"{what}-{hashlib.sha256(self.pins.read_bytes()).hexdigest()[:12]}"
        if not folder.exists():
            draft = Path(tempfile.mkdtemp(prefix="draft-", dir=self.path))
            try:
                build(draft)
                # Another lab may have finished the same work meanwhile.
                if not folder.exists():
                    draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        return folder


NOVA = Venv("nova")
CLOUDBASE_INIT = Venv("cloudbase-init")
KEYSTONE = Venv("keystone")
# Nova with what it needs to run servers: Placement, Glance and a driver for MariaDB.
COMPUTE = Venv("compute")
HEAT, ANSIBLE = Venv("heat"), Venv("ansible")
TEMPEST = Venv("tempest")
# The matrix sets this to "neutron26".
NEUTRON = Venv(os.environ.get("DOORSTEP_LAB_NEUTRON", "neutron"))
