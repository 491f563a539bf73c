"""Run commands a few at a time. Each one's output is shown whole when it ends, and the last lines say which failed."""

import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

from lab.openstack.venvs import CHECKOUT

# Open vSwitch 3.1's userspace connection tracker can fail this assertion, with or without Doorstep.
SWITCH_BUG = "conn->conn_type == CT_CONN_TYPE_DEFAULT failed"
# On a busy machine, a new server has been seen with no network at all, before it could ask Doorstep anything.
NO_DHCP = "the switch gave the server no DHCP lease"


class _Result(NamedTuple):
    name: str
    passed: bool
    seconds: float
    cpu_seconds: float


def _run(name, command):
    result, output = _attempt(name, command)
    if not result.passed and (SWITCH_BUG in output or NO_DHCP in output):
        result, again = _attempt(name, command)
        output += f"\nThe switch itself failed, so this ran once more:\n{again}"
    return result, output


def _attempt(name, command):
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=CHECKOUT, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        log.seek(0)
        passed = process.returncode == 0
        return _Result(name, passed, time.monotonic() - start, usage.ru_utime + usage.ru_stime), log.read()


def run_all(commands, at_once):
    """Start the commands in the order given, by name, and return the exit status for all of them."""
    results = []
    with ThreadPoolExecutor(at_once) as pool:
        for future in as_completed([pool.submit(_run, *each) for each in commands.items()]):
            result, output = future.result()
            print(f"\n===== {result.name}\n{output}", end="", flush=True)
            results.append(result)
    print()
    width = max(map(len, commands))
    for name, passed, seconds, cpu_seconds in sorted(results, key=lambda result: not result.passed):
        print(f"{name:{width}} {'passed' if passed else 'FAILED'} in {seconds:.0f} s, with {cpu_seconds:.0f} s of CPU")
    return 0 if all(result.passed for result in results) else 1
