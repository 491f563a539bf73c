"""Run what CI runs after the tests: real guests, the matrix, and the short passes of the deployment and the cloud."""

import sys

from lab import seal
from lab.jobs import run_all
from lab.platforms.__main__ import AT_ONCE, MODULE, ROWS, SEALED

_PYTEST = seal.pytest_command("-q", "--durations=5")
_ISOLATED, _PARITY = "tests/guest/test_isolated_network.py", "tests/guest/parity"
# These take longest, so they start first.
_JOBS = {
    "guests": (*_PYTEST, "tests/guest", f"--ignore={_ISOLATED}", f"--ignore={_PARITY}"),
    "deploy": (*MODULE, "lab.deploy", "--short"),
    "cloud": (*SEALED, "lab.whole_cloud", "--short"),
    "isolated": (*_PYTEST, _ISOLATED),
    "parity": (*_PYTEST, _PARITY),
}
# Emulation takes long, and the row no-ipv6 also has this driver on the kernel datapath.
_ROWS = {name: command for name, command in ROWS.items() if name != "kernel-ovs"}

if __name__ == "__main__":
    sys.exit(run_all(_JOBS | _ROWS, AT_ONCE))
