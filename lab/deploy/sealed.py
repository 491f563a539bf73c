"""Make one run, inside the seal: `python -m lab.deploy.sealed RUN WORK CGROUP [short]`."""

import importlib
import shutil
import sys
from pathlib import Path

from lab.deploy.site import Site
from lab.site import Lab
from lab.system import run


def main(name, work, cgroup, short=""):
    module = importlib.import_module(f"lab.deploy.runs.{name}")
    print(f"{name}: {module.__doc__}", flush=True)
    shutil.rmtree(Path(work, "hosts"), ignore_errors=True)
    with Lab() as lab:
        run("mount", "-t", "cgroup2", "cgroup2", "/sys/fs/cgroup")
        site = Site(lab, Path(work), Path("/sys/fs/cgroup", cgroup))
        try:
            module.main(site, bool(short))
        except Exception:
            for host in site.hosts:
                print(f"--- The end of {host.name}'s journal\n{host.journal()}", flush=True)
            raise


if __name__ == "__main__":
    main(*sys.argv[1:])
