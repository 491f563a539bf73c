import pytest

from lab.site import Lab
from tests.guest.cloud import Cloud


@pytest.fixture(scope="package")
def cloud():
    with Lab() as lab:
        yield Cloud(lab)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Logs vanish with the seal, so a failure takes their ends along."""
    report = yield
    if report.failed and "cloud" in item.funcargs:
        directory = item.funcargs["cloud"].lab.directory
        for log in sorted([*directory.glob("*doorstep*.log"), *directory.glob("qemu*.log")]):
            report.sections.append((log.name, log.read_text(errors="replace")[-3000:]))
    return report
