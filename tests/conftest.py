import pytest
from hypothesis import HealthCheck, settings

from lab.vm import kernel_datapath

# Seeded, so that a failure repeats, and with no deadline, since speed is the benchmarks' business.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def _kernel_driver(item):
    return item.callspec.params.get("kernel_driver") if hasattr(item, "callspec") else None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: _kernel_driver(item) is not None)


@pytest.fixture(scope="session", autouse=True)
def kernel_runs(request):
    drivers = filter(None, map(_kernel_driver, request.session.items))
    return {driver: kernel_datapath.start(driver) for driver in drivers}
