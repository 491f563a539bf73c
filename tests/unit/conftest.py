import pytest
from hypothesis import HealthCheck, settings

from doorstep.hypervisor.state import StateDirectory

# Seeded, so that a failure repeats, and with no deadline, since speed is the benchmarks' business.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def directory(tmp_path):
    directory = StateDirectory(tmp_path)
    directory.create()
    return directory
