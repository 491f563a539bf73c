"""The tests marked `core` again, on the kernel datapath, which most hypervisors use.

Under emulation they take minutes, so `conftest.py` starts them first and looks at them last.
"""

import re

import pytest

from lab.vm.kernel_datapath import MOST_SECONDS


@pytest.mark.timeout(MOST_SECONDS)
@pytest.mark.parametrize("kernel_driver", ["ovn", "ovs"])
def test_the_core_suite_passes_on_the_kernel_datapath(kernel_runs, kernel_driver):
    done = kernel_runs[kernel_driver].result()
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert re.search(rf"test_datagrams\w+\[{kernel_driver}-4\] PASSED", done.stdout)
    assert "SKIPPED" not in done.stdout
