"""Build on the workstation, then make each run in a seal: `python -m lab.deploy [--short] [RUN...]`."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab.deploy.artifacts import Artifacts
from lab.deploy.roots import FOLDER, HOST, WORKSTATION
from lab.system import wait_until

RUNS = ("package", "fleet", "containers", "release", "issuer")


def _cgroups():
    """Return where the machine has mounted the unified hierarchy."""
    mounts = map(str.split, Path("/proc/mounts").read_text().splitlines())
    found = [Path(words[1]) for words in mounts if words[2] == "cgroup2"]
    return found[0] if found else sys.exit("the hosts' systemd needs cgroup2 to be mounted")


def _build(artifacts, runs):
    artifacts.copy_source()
    artifacts.build_packages()
    artifacts.lint()
    if {"containers", "release", "issuer"} & set(runs):
        artifacts.build_wheels()
    if {"containers", "issuer"} & set(runs):
        artifacts.build_images()
    if "release" in runs:
        artifacts.add_older_python()


def make_run(name, work, short):
    """Return whether it passed. The seal ends every process, but a cgroup outlives it."""
    cgroup = Path(tempfile.mkdtemp(prefix="doorstep-lab-", dir=_cgroups()))
    try:
        inner = sys.executable, "-m", "lab.deploy.sealed", name, work, cgroup.name, *(["short"] if short else [])
        return subprocess.run([sys.executable, "-m", "lab.seal", *inner], stdin=subprocess.DEVNULL).returncode == 0
    finally:
        wait_until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), "the hosts to end", 120)
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)


def main():
    parser = argparse.ArgumentParser(
        prog="./run deploy", description="Deploy Doorstep on hosts that boot with systemd."
    )
    parser.add_argument("--short", action="store_true", help="only the main steps of the run `package`, as in CI")
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"any of {', '.join(RUNS)} (default: all)")
    arguments = parser.parse_args()
    runs = arguments.runs or (RUNS[:1] if arguments.short else RUNS)
    if unknown := set(runs) - set(RUNS):
        parser.error(f"there is no run named {unknown.pop()!r}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    WORKSTATION.make()
    with tempfile.TemporaryDirectory(prefix="work-", dir=FOLDER) as work, ThreadPoolExecutor() as pool:
        os.chmod(work, 0o755)
        host = pool.submit(HOST.make)
        _build(Artifacts(Path(work)), runs)
        host.result()
        failed = [name for name in runs if not make_run(name, work, arguments.short)]
    print(f"Failed: {', '.join(failed)}" if failed else "Every run passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
