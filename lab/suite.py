"""Runs every test, in two lanes that each have a seal of their own.

The tests with OpenStack and VMs mostly compute, and the others mostly wait, so together they fill two cores.
"""

import subprocess
import sys
import tempfile

from lab import seal

_COMPUTING = ("tests/guest", "tests/openstack")
_PYTEST = (sys.executable, "-m", "lab.seal", sys.executable, "-m", "pytest", "-q", "--durations=10")


def main():
    seal.require()
    with tempfile.TemporaryFile("w+") as log:
        # Its time-outs are the longer ones, so it gives way.
        command = "nice", "-n", "5", *_PYTEST, "-p", "no:cacheprovider", *_COMPUTING
        computing = subprocess.Popen(command, stdout=log, stderr=log)
        waiting = subprocess.run([*_PYTEST, *(f"--ignore={folder}" for folder in _COMPUTING)], check=False)
        print(f"\nMeanwhile, {' and '.join(_COMPUTING)}:", flush=True)
        computing.wait()
        log.seek(0)
        print(log.read(), end="")
    return 1 if waiting.returncode or computing.returncode else 0


if __name__ == "__main__":
    sys.exit(main())
