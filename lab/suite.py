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
_OPENSTACK = "tests/openstack"
_LONG_RUNS = "tests/guest", "tests/whole_cloud", "tests/tools"


def parts():
    # These take longest, so they start first. Each builds one driver's cloud.
    on_ovs = "ovs or l2_extension"
    commands = {
        f"{_OPENSTACK} on {driver}": (*_PYTEST, "--durations=5", _OPENSTACK, "-k", chosen)
        for driver, chosen in (("ovn", f"not ({on_ovs})"), ("ovs", on_ovs))
    }
    files = [path for folder in _BY_FILE for path in (CHECKOUT / "tests" / folder).glob("test_*.py")]
    # A larger file takes longer, but for the one that waits through a soak.
    for path in sorted(files, key=lambda path: (path.name != "test_lab.py", -path.stat().st_size)):
        name = str(path.relative_to(CHECKOUT))
        commands[name] = (*_PYTEST, name)
    elsewhere = _OPENSTACK, *_LONG_RUNS, *(path.relative_to(CHECKOUT) for path in files)
    return commands | {"all other tests": (*_PYTEST, *(f"--ignore={name}" for name in elsewhere))}


if __name__ == "__main__":
    seal.require()
    sys.exit(run_all(parts(), _AT_ONCE))
