"""Files, options and names change under the agent, and a bad change leaves the last good value in force."""

import socket
import threading

import pytest

from doorstep.agent.sources import names
from doorstep.agent.sources.inputs import Inputs
from doorstep.common.config import files
from doorstep.common.config.credentials import system_bundle
from doorstep.common.config.loader import ConfigSource
from doorstep.common.contracts import records
from lab.system import wait_until

CHANNEL = '[channels.{name}]\nprotocol = "http"\nport = 7\nbackends = ["192.0.2.1:7"]\n'


@pytest.fixture
def inputs(tmp_path, directory, monkeypatch):
    monkeypatch.setattr(files, "QUIET_SECONDS", 0)
    options = f"[doorstep]\nchannels_file = {tmp_path}/channels.toml\nsecrets_dir = {tmp_path}\n"
    (tmp_path / "agent.ini").write_text(options)
    (tmp_path / "channels.toml").write_text(CHANNEL.format(name="one"))
    config = ConfigSource([tmp_path / "agent.ini"])
    inputs = Inputs(config, config.load(), directory, lambda: None)
    inputs.services(None)
    return inputs


def append(path, text):
    path.write_text(path.read_text() + text)


def served(inputs, api_record=None):
    listeners = inputs.services(api_record).listeners
    return [each.channel.name for each in listeners], [each.code for each in inputs.troubles]


def test_nothing_changes_until_a_file_does(inputs, tmp_path):
    before = inputs.services(None)
    assert inputs.services(None) is before
    append(tmp_path / "agent.ini", "proxy_threads = 2\n")
    assert inputs.services(None).settings.proxy_threads == 2


def test_a_wrong_edit_leaves_the_last_good_options_and_channels(inputs, tmp_path):
    append(tmp_path / "agent.ini", "proxy_threads = many\n")
    append(tmp_path / "channels.toml", "prot")
    assert served(inputs) == (["one"], ["config_refused", "channels_file_refused"])
    assert inputs.settings.proxy_threads == 1


def test_a_file_that_has_gone_changes_nothing_until_the_operator_says_so(inputs, tmp_path):
    (tmp_path / "agent.ini").write_text("")
    assert served(inputs) == (["one"], ["config_refused"])
    inputs.read_again()
    assert served(inputs) == ([], [])


def test_options_that_were_refused_for_another_file_are_tried_again(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr("doorstep.agent.sources.inputs._RETRY_SECONDS", 0)
    append(tmp_path / "agent.ini", "[DEFAULT]\nnova_metadata_protocol = https\nnova_metadata_host = localhost\n")
    append(tmp_path / "agent.ini", f"auth_ca_cert = {tmp_path}/ca.pem\n")
    assert served(inputs)[1] == ["config_refused"]
    (tmp_path / "ca.pem").symlink_to(system_bundle())
    assert "config_refused" not in served(inputs)[1] and inputs.settings.nova.tls


def test_an_option_that_takes_a_restart_waits_for_one_and_the_others_apply(inputs, tmp_path):
    append(tmp_path / "agent.ini", "driver = ovs\nproxy_threads = 2\n")
    assert served(inputs)[1] == ["restart_needed"]
    assert (inputs.settings.driver, inputs.settings.proxy_threads) == (None, 2)


def test_a_channel_is_closed_until_it_has_its_secret_and_then_keeps_the_last_good_one(inputs, tmp_path):
    append(tmp_path / "channels.toml", 'signing_key = "key"\n')
    assert served(inputs) == ([], ["credentials_refused"])
    (tmp_path / "key").write_text("first\n")
    assert served(inputs) == (["one"], [])
    (tmp_path / "key").unlink()
    assert served(inputs) == (["one"], ["credentials_refused"])
    assert inputs.services(None).listeners[0].credentials.secrets == {"key": b"first"}


def test_a_bad_record_of_the_apis_channels_changes_nothing(inputs):
    keys = {"protocol": "tcp", "backends": ["192.0.2.1:7"]}
    record = records.encode_channels(
        {"a": {"name": "clash", "port": 7, **keys}, "b": {"name": "two", "port": 8, **keys}}
    )
    assert served(inputs, record) == (["one", "clash", "two"], [])
    assert served(inputs, "{") == (["one", "clash", "two"], ["api_channel_refused"])


def test_a_change_counts_once_and_only_when_the_file_has_come_to_rest(tmp_path, monkeypatch):
    path, watch = tmp_path / "file", files.FileWatch()
    assert [watch.has_changed([path]) for _ in range(2)] == [True, False]
    with open(path, "w") as writer:
        writer.write("half")
        writer.flush()
        monkeypatch.setattr(files, "QUIET_SECONDS", 0)
        assert not watch.has_changed([path])
    monkeypatch.setattr(files, "QUIET_SECONDS", 3600)
    assert not watch.has_changed([path])
    monkeypatch.setattr(files, "QUIET_SECONDS", 0)
    assert [watch.has_changed([path]) for _ in range(2)] == [True, False]


@pytest.fixture
def dns(monkeypatch):
    """Maps each name to a function that gives its addresses."""
    zone = {}
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda name, *_, **__: [(0, 0, 0, "", (each, 0)) for each in zone[name]()]
    )
    monkeypatch.setattr(names, "REFRESH_SECONDS", 0)
    return zone


def test_a_names_addresses_are_sorted_and_kept_while_dns_is_away_and_across_a_restart(directory, dns):
    failures = []

    def away():
        failures.append(1)
        raise socket.gaierror(socket.EAI_AGAIN, "try again")

    dns["nova"] = lambda: ["fd00::1", "192.0.2.10", "0.0.0.0", "192.0.2.9"]
    resolver, expected = names.Names(directory, lambda: None), {"nova": ("192.0.2.9", "192.0.2.10", "fd00::1")}
    wait_until(lambda: resolver.resolve(["nova"]) == expected, "the answer")
    dns["nova"] = away
    wait_until(lambda: resolver.resolve(["nova"]) != expected or len(failures) > 2, "several failures")
    assert resolver.resolve(["nova"]) == names.Names(directory, lambda: None).resolve(["nova"]) == expected


def test_a_slow_name_delays_no_other_and_wakes_the_agent_when_it_answers(directory, dns):
    answering, woken = threading.Event(), []
    dns |= {"slow": lambda: answering.wait(30) and ["192.0.2.1"], "quick": lambda: ["192.0.2.2"]}
    resolver = names.Names(directory, lambda: woken.append(1))
    wait_until(lambda: resolver.resolve(["slow", "quick"]) == {"quick": ("192.0.2.2",)}, "the quick name")
    answering.set()
    wait_until(lambda: len(woken) == 2, "the agent to be woken")
    assert resolver.resolve(["slow", "quick"])["slow"] == ("192.0.2.1",)
