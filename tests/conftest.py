import re

import pytest

from lab.site import Lab
from tests.system.support import assert_no_failure_is_logged

_COMPLAINT = re.compile(r" doorstep\.|\|(EMER|ERR)\||fatal_signal| ERROR (?!stevedore|\S*impl_rabbit|\S*ml2.managers)")


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab
        assert_no_failure_is_logged(lab)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Logs vanish with their lab, so a failure takes along the ends of Doorstep's and VMs', and others' complaints."""
    report = yield
    for lab in list(Lab.open) if report.failed else ():
        for log in sorted([*lab.directory.glob("*.log"), *lab.directory.glob("*/doorstep/state/doorstep/*.log")]):
            lines = log.read_text(errors="replace").splitlines()
            if "doorstep" not in str(log) and not log.name.startswith("qemu"):
                lines = list(filter(_COMPLAINT.search, lines))
            if lines:
                report.sections.append((log.name, "\n".join(line[:400] for line in lines[-30:])))
    return report
