"""Tests against real Nova and Neutron. Starting them takes long, so all tests share the clouds."""

import pytest

from lab.site import Lab
from tests.openstack.cloud import Cloud


def _cloud(driver, **options):
    with Lab() as lab:
        yield Cloud(lab, driver, **options)


@pytest.fixture(scope="package")
def ovn_cloud():
    yield from _cloud("ovn")


@pytest.fixture(scope="package")
def ovs_cloud():
    yield from _cloud("ovs")


@pytest.fixture(scope="module")
def cloud_without_plugin():
    yield from _cloud("ovs", channels=False, sections={"ml2": {"mechanism_drivers": "openvswitch,l2population"}})


@pytest.fixture(params=["ovn", "ovs"])
def cloud(request):
    """Each driver's cloud, with Doorstep running on its host."""
    cloud = request.getfixturevalue(f"{request.param}_cloud")
    assert cloud.doorstep.agent.running
    return cloud
