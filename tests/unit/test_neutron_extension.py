"""The parts of the Neutron extension that need no Neutron."""

from importlib import metadata

import pytest

from doorstep.neutron import internals
from doorstep.neutron.l2.hold import Hold


@pytest.fixture
def times_out(caplog):
    hold = Hold(0.01)

    def report(port_ids, unready, without_device):
        def one_pass():
            hold.begin_pass()
            hold.end_pass(set(unready), set(without_device), set())

        caplog.clear()
        hold.wait(port_ids, one_pass)
        return "was not ready" in caplog.text

    return report


def test_a_port_is_held_only_once_its_device_exists(times_out):
    assert not times_out("a", unready="a", without_device="a")
    assert not times_out("a", unready="a", without_device="a")
    assert times_out("a", unready="a", without_device="")


def test_a_port_without_a_device_neither_holds_nor_frees_its_batch(times_out):
    assert not times_out("ab", unready="a", without_device="a")
    assert times_out("ac", unready="ac", without_device="a")


@pytest.mark.parametrize(
    ("version", "is_refused"),
    [("9.4.1", True), ("24.0.0", True), ("25.2.1.dev14", True), ("26.0.0.0rc1", False), ("0.0.1.dev1", False)],
)
def test_which_releases_are_refused(monkeypatch, version, is_refused):
    monkeypatch.setattr(metadata, "version", {"neutron": version}.get)
    assert (version in (internals.refusal(()) or "")) == is_refused


def test_a_part_of_neutron_that_has_gone_is_named(monkeypatch):
    monkeypatch.setattr(metadata, "version", {"neutron": "31.0.0"}.get)
    assert "json:JSONDecoder.gone, which Neutron 31.0.0" in internals.refusal(("json:loads", "json:JSONDecoder.gone"))
