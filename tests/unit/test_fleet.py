"""Hosts' records, and what the plugin makes of them."""

import json
from dataclasses import replace

import pytest

from doorstep.common.contracts import host_record
from doorstep.common.contracts.host_record import HostRecord
from doorstep.common.contracts.troubles import Code
from doorstep.neutron.l2.state_report import extended
from doorstep.neutron.server.fleet import Sighting, Wanted, describe_channel, describe_host

WANTED = Wanted.of("definitions", True, {"network1-x": ["channel1-x"]})
PORTS = {"ready": 2, "pending": 0, "skipped": 0}
CURRENT = HostRecord("1.0", True, {}, PORTS, WANTED.digest, {}, {"channel1": "network1", "": "network2"})


def seen(is_running=True, **changes):
    return Sighting("hv", "ovn", is_running, host_record.encode(replace(CURRENT, **changes)))


def test_a_host_that_reports_enforces_policies():
    released = json.dumps(json.loads(seen().record) | {"policies": True})
    hosts = (seen(), *(seen()._replace(record=each) for each in (released, None, "{")))
    expected = ["enforced", "enforced", "unsupported", "unknown"]
    assert [describe_host(each, WANTED)["metadata_policy"] for each in hosts] == expected


@pytest.mark.parametrize(
    ("sighting", "state", "channels", "channel"),
    [
        (seen(), "healthy", "current", "in_force"),
        (seen(is_running=False), "stopped", "current", "in_force"),
        (seen(channels="older"), "healthy", "behind", "pending"),
        (seen(openings={"channel1": "network1 network2"}), "healthy", "behind", "pending"),
        (seen(openings={"": "network1"}), "healthy", "behind", "pending"),
        (seen(openings={"channel1 channel2": "network1"}), "healthy", "behind", "in_force"),
        (seen(is_running=False, openings=None), "stopped", "unknown", "pending"),
        (seen(healthy=False, failing={"channel1": "no secret"}), "unhealthy", "current", "failing"),
    ],
)
def test_a_host_is_compared_with_the_api(sighting, state, channels, channel):
    host, counts = describe_host(sighting, WANTED), describe_channel("channel1-x", [sighting], WANTED)
    assert (host["state"], host["channels"]) == (state, channels)
    assert [name for name in ("in_force", "pending", "failing") if counts[name]] == [channel]


def test_a_damaged_record_harms_only_its_own_host():
    good = json.loads(seen().record)
    damaged = [json.dumps(good | {key: value}) for key in good for value in ([1], {"a": {}}, -1.5)]
    for record in (*damaged, "", "[" * 4000, "x" * 10**6, False, 7):
        bad = Sighting("bad", "ovs", True, record)
        assert describe_host(bad, WANTED)["state"] == "unreadable", record
        assert describe_channel("channel1-x", [bad, seen()], WANTED)["in_force"] == 1


def test_a_hosts_text_stays_text_and_unknown_keys_are_ignored():
    record = json.dumps(json.loads(seen(troubles={"new_code": "\x1b[2J\ud800"}).record) | {"later": 1})
    [trouble] = describe_host(Sighting("hv", "ovn", True, record), WANTED)["troubles"]
    assert trouble == {"code": "new_code", "message": r"\x1b[2J\ud800"}


def test_a_record_always_fits_and_never_breaks_the_ovs_agents_report():
    failing = {f"{n:08x}": "é" * 500 for n in range(1000)}
    worst = seen(troubles=dict.fromkeys(Code, "é" * 500), failing=failing, openings={"": "network1 " * 5000})
    assert len(worst.record) <= host_record.MAX_CHARACTERS
    assert describe_host(worst, WANTED)["channels"] == "behind"
    for taken in range(0, 4080, 20):
        assert len(json.dumps(extended({"a": "x" * taken}, worst.record, True))) <= 4095
    assert extended({}, worst.record, True) == {"doorstep": {"running": True, "record": worst.record}}
    assert extended({}, None, False) == {}
