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

if __name__ == "__main__":
    sys.exit(run_all(_JOBS | ROWS, AT_ONCE))
