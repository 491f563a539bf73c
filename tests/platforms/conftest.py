"""Short tests that pass through every program and library. The matrix repeats them on each platform."""

import pytest

from lab.deployment import Deployment
from lab.site import Lab


@pytest.fixture(scope="module", params=["ovn", "ovs"])
def shared_site(request):
    with Lab() as lab:
        yield Deployment(lab, request.param)


@pytest.fixture
def site(shared_site):
    yield shared_site
    assert "Traceback" not in shared_site.logs()
    assert shared_site.doorstep.agent.running
