"""Run commands a few at a time. Each one's output is shown whole when it ends, and the last lines say which failed."""

import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

from lab.openstack.venvs import CHECKOUT

# Open vSwitch 3.1's userspace connection tracker can fail this assertion, with or without Doorstep.
SWITCH_BUG = "conn->conn_type == CT_CONN_TYPE_DEFAULT failed"


def _run(name, command):
    start = time.monotonic()
    passed, output = _attempt(command)
    if not passed and SWITCH_BUG in output:
        passed, again = _attempt(command)
        output += f"\nOpen vSwitch crashed in its connection tracker, so this ran once more:\n{again}"
    return name, passed, time.monotonic() - start, output


def _attempt(command):
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        done = subprocess.run(command, cwd=CHECKOUT, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=False)
        log.seek(0)
        return done.returncode == 0, log.read()


def run_all(commands, at_once):
    """Start the commands in the order given, by name, and return the exit status for all of them."""
    results = []
    with ThreadPoolExecutor(at_once) as pool:
        for future in as_completed([pool.submit(_run, *each) for each in commands.items()]):
            name, passed, seconds, output = future.result()
            print(f"\n===== {name}\n{output}", end="", flush=True)
            results.append((name, passed, seconds))
    print()
    width = max(map(len, commands))
    for name, passed, seconds in sorted(results, key=lambda result: not result[1]):
        print(f"{name:{width}} {'passed' if passed else 'FAILED'} in {seconds:.0f} s")
    return 0 if all(passed for _, passed, _ in results) else 1
