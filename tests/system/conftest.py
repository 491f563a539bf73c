"""Real OVS, OVN and HAProxy in the sealed lab. A test that takes `site` runs on both drivers."""

import pytest

from lab.deployment import Deployment
from lab.site import Lab
from tests.system.support import assert_no_failure_is_logged

DRIVERS = ["ovn", "ovs"]


@pytest.fixture(scope="module", params=DRIVERS)
def shared_site(request):
    with Lab() as lab:
        yield Deployment(lab, request.param, **getattr(request.module, "OPTIONS", {}))


@pytest.fixture
def site(shared_site):
    """Shared by the module's tests, which each boot their own guests."""
    shared_site.nova.script = None
    shared_site.set_channels()
    yield shared_site
    assert_no_failure_is_logged(shared_site.lab)
    assert shared_site.doorstep.agent.running


@pytest.fixture(params=DRIVERS)
def driver(request):
    return request.param
