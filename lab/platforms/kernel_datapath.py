"""Run one driver's core tests on the kernel datapath: `python -m lab.platforms.kernel_datapath DRIVER`.

This runs in the seal. If the machine lacks Open vSwitch's module, it boots a VM.
"""

import re
import shutil
import sys
from pathlib import Path

from lab import seal
from lab.openstack.venvs import CHECKOUT
from lab.site import Lab
from lab.system import run
from lab.vm.machine import Machine

_MOST_SECONDS = 4000
# Emulation is slow, and the datapath has no part in what these show.
_LEFT_OUT = (
    *(f"test_{name}.py" for name in ("affinity", "lease", "places", "resolver", "restarts", "shared_ports", "trunks")),
    *("breaks_off", "come_and_go", "named_caller", "service_returns", "tokens_behave", "where_it_is_granted"),
)
_OPTIONS = {"cwd": CHECKOUT, "check": False, "timeout": _MOST_SECONDS}


def _machine_has_the_module():
    if Path("/sys/module/openvswitch").exists():
        return True
    return shutil.which("modprobe") and run("modprobe", "--dry-run", "openvswitch", check=False).returncode == 0


def _pytest(*arguments):
    pytest = seal.pytest_command("--tb=short", "-p", "no:hypothesispytest", "--maxfail=3", *arguments)
    return "env", "DOORSTEP_LAB_DATAPATH=system", *pytest


def run_tests(vm, *arguments):
    """Run pytest with these arguments on the kernel datapath of a VM that has just booted."""
    vm.run("modprobe", "openvswitch", timeout=_MOST_SECONDS)
    # Open vSwitch 3.1 counts no CPU in a machine's first 10 s, and then loses every packet.
    vm.run("sh", "-c", 'until [ "$(cut -d. -f1 /proc/uptime)" -gt 10 ]; do sleep 1; done', timeout=_MOST_SECONDS)
    return vm.run(*_pytest(*arguments), **_OPTIONS)


def main(driver):
    # Each test goes to exactly one of the two drivers' runs.
    chosen = " and not ".join(("ovn" if driver == "ovn" else "not ovn", *_LEFT_OUT))
    arguments = "-v", "tests/system", "-m", "core", "-k", chosen
    if _machine_has_the_module():
        run("modprobe", "openvswitch", check=False)
        done = run(*_pytest(*arguments), **_OPTIONS)
    else:
        with Lab() as lab:
            done = run_tests(Machine(lab, memory_mib=1536, own_clock=True), *arguments)
    print(done.stdout, done.stderr, end="")
    # Only the kernel datapath passes fragmented datagrams, so that test must be among those that ran.
    has_run_all = re.search(rf"test_datagrams\w+\[{driver}-4\] PASSED", done.stdout) and "SKIPPED" not in done.stdout
    return done.returncode or int(not has_run_all)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
