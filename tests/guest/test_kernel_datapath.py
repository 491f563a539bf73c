"""The core behaviour suite on Open vSwitch's kernel datapath, which most hypervisors use."""

import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lab.site import Lab
from lab.system import run
from lab.vm.machine import Machine

DRIVERS = ["ovn", "ovs"]
CHECKOUT = Path(__file__).parents[2]
SUITE_SECONDS = 1500

pytestmark = pytest.mark.timeout(SUITE_SECONDS + 500)


def machine_has_the_module():
    if Path("/sys/module/openvswitch").exists():
        return True
    return shutil.which("modprobe") and run("modprobe", "--dry-run", "openvswitch", check=False).returncode == 0


def run_core_suite(driver):
    # Each test goes to exactly one of the two runs.
    selection = "ovn" if driver == "ovn" else "not ovn"
    command = (
        *("env", "DOORSTEP_LAB_DATAPATH=system", sys.executable, "-m", "lab.seal", sys.executable),
        *("-m", "pytest", "tests/system", "-m", "core", "-k", selection, "--tb=short", "--durations=10"),
        *("-v", "-p", "no:cacheprovider", "-p", "no:hypothesispytest", "--maxfail=3"),
    )
    options = {"cwd": CHECKOUT, "check": False, "timeout": SUITE_SECONDS}
    if machine_has_the_module():
        run("modprobe", "openvswitch", check=False)
        return run(*command, **options)
    with Lab() as lab:
        vm = Machine(lab, memory_mib=1536, own_clock=True)
        vm.run("modprobe", "openvswitch")
        # Open vSwitch 3.1 counts no CPU in a machine's first 10 s, and then loses every packet.
        vm.wait_until(lambda: float(vm.run("cat", "/proc/uptime").stdout.split()[0]) > 10, "10 s of uptime")
        return vm.run(*command, **options)


@pytest.fixture(scope="module")
def runs(request):
    """The selected drivers run side by side, since an emulated machine uses one core."""
    chosen = [item.callspec.params["driver"] for item in request.session.items if item.path == request.path]
    with ThreadPoolExecutor() as pool:
        yield {driver: pool.submit(run_core_suite, driver) for driver in chosen}


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_core_suite_passes_on_the_kernel_datapath(runs, driver):
    done = runs[driver].result()
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert re.search(rf"test_datagrams\w+\[{driver}-4\] PASSED", done.stdout)
    assert "SKIPPED" not in done.stdout
