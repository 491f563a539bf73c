"""Run what CI runs after the tests: the matrix, and the short passes of the deployment and of the whole cloud."""

import sys

from lab.jobs import run_all
from lab.platforms.__main__ import AT_ONCE, MODULE, ROWS, SEALED

_SHORT_PASSES = {"deploy": (*MODULE, "lab.deploy", "--short"), "cloud": (*SEALED, "lab.whole_cloud", "--short")}

if __name__ == "__main__":
    sys.exit(run_all(_SHORT_PASSES | ROWS, AT_ONCE))
