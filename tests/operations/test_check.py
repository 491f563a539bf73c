"""`doorstep check`, which needs no host."""

import pytest

from doorstep.cli.main import main
from lab.agent import COMMAND
from lab.system import run

STOCK = """\
[DEFAULT]
nova_metadata_host = nova.example
metadata_proxy_shared_secret = hush
metadata_workers = 4
[ovn]
ovn_nb_connection = tcp:192.0.2.1:6641
[cache]
enabled = true
"""
CHANNEL = '[channels.web]\nprotocol = "http"\nport = 8080\nbackends = ["192.0.2.7:80"]\nnetworks = ["*"]\n'


@pytest.fixture
def check(tmp_path, capsys):
    def run(options, channels=None):
        if channels is not None:
            (tmp_path / "channels.toml").write_text(channels)
            options += f"[doorstep]\nchannels_file = {tmp_path}/channels.toml\nsecrets_dir = {tmp_path}\n"
        (tmp_path / "agent.ini").write_text(options)
        status = main(["check", "--config-file", str(tmp_path / "agent.ini")])
        out, err = capsys.readouterr()
        assert "hush" not in out + err
        return status, out, err

    return run


def test_an_ascii_locale_changes_neither_a_secret_nor_a_message(tmp_path):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    (tmp_path / "agent.ini").write_text("[DEFAULT]\nmetadata_proxy_shared_secret = café\n[cache]\nclé = 1\n", "utf-8")
    done = run(COMMAND, "check", "--config-file", tmp_path / "agent.ini", env=ascii_only)
    assert "The configuration is valid" in done.stdout and r"cl\xe9" in done.stdout


def test_a_policy_under_a_misspelled_section_is_an_error(check):
    status, _, err = check("[metadata-policy]\nenabled = false\n")
    assert (status, "it belongs in [metadata_policy]" in err) == (1, True)


def test_a_stock_file_is_valid_and_its_idle_options_are_listed(check):
    status, out, err = check(STOCK, CHANNEL)
    assert (status, err) == (0, "")
    assert "agent.ini, line 4: [DEFAULT] metadata_workers has no effect" in out
    assert "ovn_nb_connection has no effect" in out
    assert "[cache] enabled" in out
    assert "http://nova.example:8775" in out
    assert "channel web: http port 8080 to 192.0.2.7:80" in out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("[doorstep]\nchanels_file = x\n", "line 2: [doorstep] chanels_file is unknown; did you mean 'channels_file'?"),
        ("[DEFAULT]\nmetadata_proxy_shared_secrt = hush\n", "did you mean 'metadata_proxy_shared_secret'?"),
        ("[DEFAULT]\nchannels_file = x\n", "it belongs in [doorstep]"),
        ("[doorstop]\ntrunk_links = true\n", "it belongs in [doorstep]"),
        ("[DEFAULT]\nnova_metadata_port = eighty\n", "line 2: [DEFAULT] nova_metadata_port"),
        ("[DEFAULT]\nnova_metadata_protocol = https\nauth_ca_cert = /missing.pem\n", "/missing.pem: No such file"),
        ("[ovn]\novn_sb_connection = ssl:192.0.2.1:6642\n", "ovn_sb_private_key"),
        ("[doorstep]\nuser = root\n", "is root"),
        ("[doorstep]\nmetadata_dir = /missing\n", "/missing: No such file"),
        ("[doorstep]\naccess_log = /missing/log\n", "no folder /missing"),
    ],
)
def test_a_wrong_option_is_named_in_one_line(check, options, words):
    status, _, err = check(options)
    assert (status, err.count("\n")) == (1, 1)
    assert words in err


@pytest.mark.parametrize(
    ("channels", "words"),
    [
        (CHANNEL.replace("backends", "backend"), "key 'backend': is unknown; did you mean 'backends'?"),
        (CHANNEL + 'signing_key = "key"\n', "key: No such file"),
        (CHANNEL + "port = \n", "not valid TOML"),
        (CHANNEL.replace("port = ", "port =\N{NO-BREAK SPACE}"), "line 3, column 7); the character there is NO-BREAK"),
    ],
)
def test_a_wrong_channel_is_named_with_its_file(check, channels, words):
    status, _, err = check(STOCK, channels)
    assert status == 1
    assert "channels.toml: " in err
    assert words in err
