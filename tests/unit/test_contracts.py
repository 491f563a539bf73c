"""What the first release stored and sent is still read, and it can read what is sent now."""

import json
import re
from pathlib import Path

import pytest

from doorstep.agent.reconciler import Outcome
from doorstep.agent.report import Progress, describe
from doorstep.common.contracts.identity import Identity
from doorstep.common.contracts.report import Report, SkippedPort
from doorstep.common.contracts.troubles import Code
from doorstep.responder.table import LiveTable
from tests.unit.support import INSTANCES, SETTINGS, a_listener, a_port, planned, services

RELEASED = Path(__file__).with_name("released")


def test_the_first_releases_report_is_read_whole():
    stored = (RELEASED / "report.v1.json").read_bytes()
    report = Report.decode(stored)
    assert (len(report.planned), len(report.ports), len(report.channels)) == (2, 3, 2)
    assert [each.reason for each in report.ports if isinstance(each, SkippedPort)] == ["device_id 'x' is not a UUID"]
    ports = zip(json.loads(stored)["ports"], report.ports, json.loads(report.encode())["ports"], strict=True)
    for port, read, again in ports:
        if "channels" in port:
            assert set(port.pop("channels")) == {each.name for each in report.channels if each.is_open_to(read)}
        assert port.items() <= again.items()


def test_a_saved_trouble_that_no_longer_exists_costs_only_itself():
    troubles = [{"code": "tripwires_down", "message": ""}, {"code": "flows", "message": ""}]
    stored = json.loads((RELEASED / "report.v1.json").read_bytes()) | {"troubles": troubles}
    assert [each.code for each in Report.decode(json.dumps(stored).encode()).troubles] == ["flows"]


def test_a_report_grows_with_its_ports_plus_its_channels():
    def size(ports, channels):
        listeners = (a_listener(f"c{n}", port=1000 + n, networks=["*"]) for n in range(channels))
        plan, _ = planned(*map(a_port, range(ports)), offered=services(*listeners))
        return len(describe(Progress(SETTINGS, outcome=Outcome(plan))).encode())

    assert size(40, 20) - size(40, 10) == size(1, 20) - size(1, 10)


@pytest.mark.parametrize("damaged", [b"", b"[]", b"{}", b'{"ports": [1]}', b'{"ports": [{}]}', b"\xff"])
def test_a_damaged_report_is_refused(damaged):
    with pytest.raises(ValueError):
        Report.decode(damaged)


def test_the_first_releases_table_is_read_whole_and_up_to_a_torn_line():
    lines = (RELEASED / "responder.v1.jsonl").read_bytes().splitlines()
    table = LiveTable.load([*lines, b'{"guests": {"torn', b'{"reset": true}'])
    assert (table.settings.long_polls, len(table.guests), len(table.slots), len(table.channels)) == (3, 2, 6, 2)
    [document] = table.trunks.values()
    assert [each.segmentation_id for each in document.trunks[0].trunk_details.sub_ports] == [7]
    assert LiveTable.load([b"\xff"]) is LiveTable.load([b"{}"]) is LiveTable.load([]) is None


def test_an_identity_too_long_for_a_proxy_header_is_left_empty_and_never_cut():
    identity = Identity(
        port_id=INSTANCES[1], instance_id=INSTANCES[0], project_id="p" * 64, network_id="n", vouched=True
    )
    assert identity.proxy_id() == f"{INSTANCES[0]},,{INSTANCES[1]}"


def test_the_manual_explains_every_trouble_code_and_the_alerts_name_no_other():
    root = Path(__file__).parents[2]
    assert set(Code) <= set(re.findall(r"`(\w+)`", (root / "docs/troubleshooting.md").read_text()))
    alerts = re.findall(r'code=~?"([\w|]+)"', (root / "packaging/prometheus/alerts.yml").read_text())
    assert alerts and set("|".join(alerts).split("|")) <= set(Code)
