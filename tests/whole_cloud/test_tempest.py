"""OpenStack's own tests of the metadata service."""

import pytest

from lab.whole_cloud.tempest import Tempest
from tests.whole_cloud import checks

NEUTRONS = "neutron_tempest_plugin.scenario.test_metadata.MetadataTest"
TESTS = (
    "tempest.scenario.test_server_basic_ops.TestServerBasicOps.test_server_basic_ops",
    f"{NEUTRONS}.test_metadata_routed",
    f"{NEUTRONS}.test_metadata_ipv6_only_network",
)


@pytest.mark.parametrize("test", TESTS, ids=lambda test: test.rpartition(".")[2])
def test_it_passes_unmodified(cloud, test):
    report = Tempest(cloud).run(test)
    # A skipped test would end in "OK (skipped=1)".
    assert "\nRan 1 test in" in report and report.endswith("\nOK\n"), report
    checks.assert_hosts_are_well(cloud)
