"""Runs the core behaviour suite on Open vSwitch's kernel datapath, in a VM if this machine lacks the module."""

import os
import shutil
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

from lab.openstack.venvs import CHECKOUT
from lab.site import Lab
from lab.system import run
from lab.vm.machine import Machine

MOST_SECONDS = 4000
_OPTIONS = {"cwd": CHECKOUT, "check": False, "timeout": MOST_SECONDS}


def start(driver):
    """Returns a Future of the finished process. A VM takes only the CPU time that nothing else wants."""
    future = Future()

    def work():
        try:
            future.set_result(_run(driver))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def _machine_has_the_module():
    if Path("/sys/module/openvswitch").exists():
        return True
    return shutil.which("modprobe") and run("modprobe", "--dry-run", "openvswitch", check=False).returncode == 0


def _pytest(*arguments):
    return (
        *("env", "DOORSTEP_LAB_DATAPATH=system", sys.executable, "-m", "lab.seal", sys.executable, "-m", "pytest"),
        *("--tb=short", "-p", "no:cacheprovider", "-p", "no:hypothesispytest", "--maxfail=3", *arguments),
    )


def run_tests(vm, *arguments):
    """Run pytest with these arguments on the kernel datapath of a VM that has just booted."""
    vm.run("modprobe", "openvswitch", timeout=MOST_SECONDS)
    # Open vSwitch 3.1 counts no CPU in a machine's first 10 s, and then loses every packet.
    vm.run("sh", "-c", 'until [ "$(cut -d. -f1 /proc/uptime)" -gt 10 ]; do sleep 1; done', timeout=MOST_SECONDS)
    return vm.run(*_pytest(*arguments), **_OPTIONS)


def _run(driver):
    # Each test goes to exactly one of the two runs.
    arguments = "-v", "tests/system", "-m", "core", "-k", "ovn" if driver == "ovn" else "not ovn"
    if _machine_has_the_module():
        run("modprobe", "openvswitch", check=False)
        return run(*_pytest(*arguments), **_OPTIONS)
    with Lab() as lab:
        # This lowers one thread and what it starts. With its own clock, the VM does not notice.
        os.nice(19)
        vm = Machine(lab, memory_mib=1536, own_clock=True)
        if (session_share := Path(f"/proc/{vm.qemu.pid}/autogroup")).exists():
            session_share.write_text("19")
        return run_tests(vm, *arguments)
