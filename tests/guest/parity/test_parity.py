"""One table of guests, asked under neutron-ovn-agent and then under Doorstep, with real Neutron and Nova."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lab.system import wait_until
from tests.guest.parity import table
from tests.guest.parity.site import Site

pytestmark = pytest.mark.timeout(1800)

MANUAL = " ".join((Path(__file__).parents[3] / "docs/migrate.md").read_text().split())
# More at once would overflow the stock agent's backlog, which is 5.
_AT_ONCE = 4
_MOST_SECONDS = 120


def survey(site, questions, expected):
    """A survey counts only if the switch has lived through it."""
    for _ in range(4):
        served = ask_all(site, questions, expected)
        if not site.revive_switch():
            return served
    raise RuntimeError("the switch keeps crashing")


def ask_all(site, questions, expected):
    """Those that should be served go first, and may try again, so the others meet an agent that is ready."""
    deadline = time.monotonic() + _MOST_SECONDS

    def insist(name):
        def is_over():
            return not site.host.vswitchd.running or questions[name]()

        with contextlib.suppress(TimeoutError):
            return wait_until(is_over, name, deadline - time.monotonic(), interval=0.3)
        return False

    def try_twice(name):
        return site.host.vswitchd.running and (questions[name]() or questions[name]())

    others = [name for name in questions if name not in expected]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        served = dict(zip(expected, pool.map(insist, expected), strict=True))
    with ThreadPoolExecutor(2 * _AT_ONCE) as pool:
        return served | dict(zip(others, pool.map(try_twice, others), strict=True))


@pytest.fixture(scope="module")
def site(cloud):
    with contextlib.closing(Site(cloud)) as site:
        yield site


@pytest.fixture(scope="module")
def served(site):
    """Whether the stock agent served each row, and whether Doorstep did."""
    questions = {name: question for boot in table.BOOTS for name, question in boot(site).items()}
    site.start_stock_agent()
    by_stock = survey(site, questions, [name for name, row in table.ROWS.items() if row.by_stock])
    site.swap_agents()
    by_doorstep = survey(site, questions, [name for name, row in table.ROWS.items() if row.by_doorstep])
    return {name: (by_stock[name], by_doorstep[name]) for name in questions}


@pytest.mark.parametrize("name", table.ROWS)
def test_doorstep_serves_every_guest_that_the_stock_agent_serves(served, name):
    row, (by_stock, by_doorstep) = table.ROWS[name], served[name]
    if by_stock and not by_doorstep:
        assert row.exception, "the stock agent serves this guest, and Doorstep does not"
    assert by_doorstep == row.by_doorstep
    assert row.by_stock in (by_stock, None), "the table is wrong about the stock agent"


def test_the_manual_explains_each_exception():
    assert not {row.exception for row in table.ROWS.values() if row.exception and row.exception not in MANUAL}


def test_a_trunk_without_dhcp_or_port_security_is_listed_whole_on_the_management_nic(site, served):
    static = {"fixed_ips": [{"subnet_id": site.isolated.subnets[1]["id"]}], **table.OPEN}
    management = site.boot()
    parent = site.boot(site.isolated, beside=management, **static).port
    subport = site.tenant.create("port", network_id=site.isolated.id, **static)
    subports = [{"port_id": subport["id"], "segmentation_type": "vlan", "segmentation_id": 9}]
    site.tenant.create("trunk", port_id=parent["id"], sub_ports=subports)

    def trunks():
        return json.loads(management.guest.wait_served("/doorstep/v1/trunks", 60, timeout=5).body)["trunks"]

    [trunk] = wait_until(trunks, "the trunk", 60, interval=0.2)
    assert (trunk["port_id"], trunk["mac_address"]) == (parent["id"], parent["mac_address"])
    [listed] = trunk["trunk_details"]["sub_ports"]
    assert (listed["port_id"], listed["segmentation_id"]) == (subport["id"], 9)
    assert (listed["cidrs"], listed["mtu"]) == (site.isolated.cidrs(subport), site.isolated.mtu)
