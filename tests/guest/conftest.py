import pytest

from lab.site import Lab
from tests.guest.cloud import Cloud


@pytest.fixture(scope="package")
def cloud():
    with Lab() as lab:
        yield Cloud(lab)
