"""The operator's commands, against real OVS, OVN and HAProxy in the sealed lab."""

import pytest

from lab.deployment import Deployment
from lab.site import Lab
from tests.system.support import assert_no_failure_is_logged


@pytest.fixture(scope="module", params=["ovn", "ovs"])
def shared_site(request):
    with Lab() as lab:
        site = Deployment(lab, request.param, nova_check_interval=1, access_log=lab.directory / "access.log")
        site.port = site.boot()
        yield site


@pytest.fixture
def site(shared_site):
    """A host that serves `site.port`. Tests may stop its agent, and leave damage for it to repair."""
    yield shared_site
    doorstep = shared_site.doorstep
    shared_site.nova.script = None
    if not doorstep.agent.running:
        doorstep.start()
    doorstep.agent.wait_until(lambda: doorstep.status()["healthy"], "the host to be healthy again")
    assert_no_failure_is_logged(shared_site.lab)
