"""Tests against real Nova and Neutron. Starting them takes long, so all tests share the clouds."""

import re

import pytest

from lab.site import Lab
from tests.openstack.cloud import Cloud

_labs = []
_COMPLAINT = re.compile(r" doorstep\.| ERROR (?!stevedore|\S*impl_rabbit|\S*ml2.managers)")


def _cloud(driver, **options):
    with Lab() as lab:
        _labs.append(lab)
        yield Cloud(lab, driver, **options)
        _labs.remove(lab)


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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Logs vanish with the lab, so a failure shows their complaints."""
    report = yield
    if report.failed:
        for log in sorted(log for lab in _labs for log in lab.directory.glob("*.log")):
            lines = log.read_text(errors="replace").splitlines()
            if "doorstep" not in log.name:
                lines = [line for line in lines if _COMPLAINT.search(line)]
            if lines:
                report.sections.append((log.name, "\n".join(line[:400] for line in lines[-12:])))
    return report
