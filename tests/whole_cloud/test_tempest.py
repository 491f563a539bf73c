"""OpenStack's own tests of the metadata service."""

import pytest

from lab.whole_cloud.tempest import Tempest
from tests.whole_cloud import checks

NEUTRONS = "neutron_tempest_plugin.scenario.test_metadata.MetadataTest"
# Each test, and a request that only it makes.
TESTS = {
    "tempest.scenario.test_server_basic_ops.TestServerBasicOps.test_server_basic_ops": (
        "method=POST path=/openstack/2013-10-17/password"
    ),
    f"{NEUTRONS}.test_metadata_routed": "method=GET path=/",
    f"{NEUTRONS}.test_metadata_ipv6_only_network": "method=GET path=/openstack/",
}


def answers(cloud, request):
    return sum(log.read_text().count(f" {request} status=200 ") for log in cloud.access_logs.values())


@pytest.mark.parametrize("test", TESTS, ids=lambda test: test.rpartition(".")[2])
def test_it_passes_unmodified(cloud, test):
    before = answers(cloud, TESTS[test])
    report = Tempest(cloud).run(test)
    # A skipped test would end in "OK (skipped=1)".
    assert "\nRan 1 test in" in report and report.endswith("\nOK\n"), report
    # test_metadata_routed passes even if its requests fail.
    assert answers(cloud, TESTS[test]) > before
    checks.assert_hosts_are_well(cloud)
