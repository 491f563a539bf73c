"""Run commands a few at a time. Each one's output is shown whole when it ends, and the last lines say which failed."""

import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

from lab.openstack.venvs import CHECKOUT


def _run(name, command):
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        done = subprocess.run(command, cwd=CHECKOUT, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=False)
        log.seek(0)
        return name, done.returncode == 0, time.monotonic() - start, log.read()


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
