"""Run the tests of `./run test`, in parts that each have a seal of their own.

The tests with OpenStack mostly compute, and the others mostly wait, so several parts at once fill two cores.
"""

import sys

from lab import seal
from lab.jobs import run_all
from lab.openstack.venvs import CHECKOUT

_AT_ONCE = 7
_PYTEST = seal.pytest_command("-q")
# These are slow, and their files share no set-up.
_BY_FILE = ("system", "operations")
_LONG_RUNS = "tests/guest", "tests/whole_cloud", "tests/tools"


def parts():
    # This takes longest, so it starts first.
    commands = {"tests/openstack": (*_PYTEST, "--durations=5", "tests/openstack")}
    files = [path for folder in _BY_FILE for path in (CHECKOUT / "tests" / folder).glob("test_*.py")]
    for path in sorted(files, key=lambda path: -path.stat().st_size):
        name = str(path.relative_to(CHECKOUT))
        commands[name] = (*_PYTEST, name)
    return commands | {"all other tests": (*_PYTEST, *(f"--ignore={name}" for name in (*commands, *_LONG_RUNS)))}


if __name__ == "__main__":
    seal.require()
    sys.exit(run_all(parts(), _AT_ONCE))
