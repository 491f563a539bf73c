"""Scenarios in a whole cloud. `./run cloud` runs them, and `./run test` does not."""

import pytest

from lab.site import Lab
from lab.whole_cloud.cloud import WholeCloud

pytest.register_assert_rewrite("tests.whole_cloud.checks")


@pytest.fixture(scope="module")
def cloud(request):
    """On ML2/OVN, unless the module names another DRIVER."""
    with Lab() as lab:
        yield WholeCloud(lab, getattr(request.module, "DRIVER", "ovn"))
