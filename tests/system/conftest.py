"""Real OVS, OVN and HAProxy in the sealed lab. A test that takes `site` runs on both drivers."""

import re

import pytest

from lab.deployment import Deployment
from lab.site import Lab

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
    logs = shared_site.logs()
    assert "Traceback" not in logs
    assert "is imported without root" not in logs
    assert "Lua function" not in logs
    assert not re.search(r"\[WARNING\].* config :(?! Server \S+ is DOWN)", logs)
    assert shared_site.doorstep.agent.running


@pytest.fixture(params=DRIVERS)
def driver(request):
    return request.param
