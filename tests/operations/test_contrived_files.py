"""A contrived file gets a clear refusal from `doorstep check`, under a cap on memory and CPU time."""

import os
from itertools import pairwise

import pytest

from lab.agent import COMMAND
from lab.system import run

CHANNEL = '[channels.a]\nprotocol = "tcp"\nbackends = ["192.0.2.1:1"]\n'
TOML = {
    "a long dotted key": ("a." * 30_000 + "a = 1", "nested more than"),
    "a long dotted header": ("[" + '"a" . ' * 10_000 + "a]", "nested more than"),
    "a huge hexadecimal number": ("port = 0x" + "f" * 9000, "more than 1000 digits"),
    "a huge decimal number": ("port = " + "9" * 9000, "more than 1000 digits"),
    "deep lists": ("port = " + "[" * 3000 + "]" * 3000, "nested more than"),
    "deep tables": ("port = " + "{a=" * 3000 + "1" + "}" * 3000, "nested more than"),
    "strings that never end": ('a = """\\""" ' * 5000, "not valid TOML"),
}
NAMES = ("state_path", "nova_metadata_host", "auth_ca_cert", "nova_client_cert", "nova_client_priv_key")
OPTIONS = {
    "references that multiply": ("".join(f"{a} = {f'${b}' * 300}\n" for a, b in pairwise(NAMES)), "refer to"),
    "a header that never ends": ("[" + " " * 16_000 + "x", "expected [section]"),
    "one long line": ("debug = " + "x" * 900_000, "longer than"),
    "endless options": ("".join(f"option{number} = 1\n" for number in range(50_000)), "more than 5000 options"),
}


def refusal(*arguments):
    done = run("prlimit", f"--as={400 * 2**20}", "--cpu=10", COMMAND, "check", *arguments, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr and len(done.stderr) < 1000
    return done.stderr


def with_options(tmp_path, options):
    (tmp_path / "agent.ini").write_text(options)
    return refusal("--config-file", tmp_path / "agent.ini")


@pytest.mark.parametrize(("content", "words"), TOML.values(), ids=TOML)
def test_contrived_toml(tmp_path, content, words):
    (tmp_path / "instances/web").mkdir(parents=True)
    (tmp_path / "instances/web/instance.toml").write_text(content)
    (tmp_path / "channels.toml").write_text(CHANNEL + content)
    options = f"[doorstep]\nchannels_file = {tmp_path}/channels.toml\nmetadata_dir = {tmp_path}/instances\n"
    assert [words in line for line in with_options(tmp_path, options).splitlines()] == [True, True]


@pytest.mark.parametrize(
    "line", ["[channels.a{}.b.c.d.e.f.g]\n", "#{}\n#\n#\n#\n#\n#\n#\n"], ids=["tables", "comments"]
)
def test_a_channels_file_that_is_full_of_small_things(tmp_path, line):
    (tmp_path / "channels.toml").write_text("".join(map(line.format, range(120_000))))
    assert "far more keys" in with_options(tmp_path, f"[doorstep]\nchannels_file = {tmp_path}/channels.toml\n")


@pytest.mark.parametrize(("content", "words"), OPTIONS.values(), ids=OPTIONS)
def test_contrived_options(tmp_path, content, words):
    assert words in with_options(tmp_path, f"[DEFAULT]\n{content}")


def test_a_certificate_that_begins_for_ever_and_a_pipe_among_the_options(tmp_path):
    (tmp_path / "ca.pem").write_text("-----BEGIN A-----" * 60_000)
    options = f"[DEFAULT]\nnova_metadata_protocol = https\nauth_ca_cert = {tmp_path}/ca.pem\n"
    assert "holds no CA certificate" in with_options(tmp_path, options)
    os.mkfifo(tmp_path / "pipe.conf")
    assert "it is a pipe" in refusal("--config-dir", tmp_path)
