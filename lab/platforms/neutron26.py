"""Test the plugin, the extension and the client on the oldest Neutron and OpenStackClient that they support.

With arguments, it passes them to pytest in place of its own selection.
"""

import os
import subprocess
import sys

from lab import seal

_TESTS = (
    "tests/openstack/test_metadata.py",
    "tests/openstack/test_ml2_ovs.py::test_a_port_whose_tap_comes_later_does_not_stall_the_agent",
    "tests/openstack/test_channels.py::test_a_new_backend_and_a_withdrawn_offer_reach_the_guest",
    "tests/openstack/test_client.py",
    "tests/openstack/test_policy.py::test_a_northbound_row_is_born_with_its_policy",
)


def main(tests):
    os.environ["DOORSTEP_LAB_NEUTRON"] = "neutron26"
    subprocess.run([sys.executable, "-m", "lab.openstack.install"], check=True)
    return subprocess.run(seal.pytest_command("-q", *(tests or _TESTS)), check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
