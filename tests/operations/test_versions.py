"""`doorstep check` reports what the machine has. Old and stripped programs are the real ones with edited output."""

import platform
import re
import shutil

import ovs.version
import pytest

from doorstep.cli.main import main
from lab.system import run

PROGRAMS = ("haproxy", "ip", "ss", "ovs-ofctl", "ovs-appctl", "ovn-controller")


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    real = {name: shutil.which(name) for name in (*PROGRAMS, "sed")}

    def check(edits, hypervisor=True):
        """`edits` maps a program to a sed script for its output, or to None to remove it."""
        for name in PROGRAMS:
            if (edit := edits.get(name, "")) is not None:
                (tmp_path / name).write_text(f"#!/bin/sh\n{real[name]} \"$@\" | {real['sed']} -E '{edit}'\n")
                (tmp_path / name).chmod(0o755)
        if hypervisor:
            (tmp_path / "db.sock").touch()
        (tmp_path / "agent.ini").write_text(f"[doorstep]\novs_rundir = {tmp_path}\n")
        with monkeypatch.context() as patch:
            patch.setenv("PATH", str(tmp_path))
            return main(["check", "--config-file", str(tmp_path / "agent.ini")]), *capsys.readouterr()

    return check


def test_the_machines_versions_are_reported(check):
    status, out, err = check({})
    assert (status, err) == (0, "")
    assert f"found Python {platform.python_version()}\n" in out
    assert f"found ovs library {ovs.version.VERSION}\n" in out
    assert re.search(r"found haproxy \S+ with Lua, OpenSSL, namespaces, PCRE\n", out)
    packages = "haproxy", "iproute2", "iproute2", "openvswitch-common", "openvswitch-common", "ovn-host"
    for name, package in zip(PROGRAMS, packages, strict=True):
        release = re.match(r"\d+\.\d+", run("dpkg-query", "-Wf", "${Version}", package).stdout)[0]
        assert f"found {name} {release}." in out


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"haproxy": None}, "haproxy is not on PATH"),
        ({"haproxy": r"1s/version \S+/version 2.4.24-0ubuntu0.22.04.1/"}, "too old; install HAProxy 2.6 or later"),
        ({"haproxy": r"1s/.*/HA-Proxy version 1.8.27-493ce0b 2020/"}, "haproxy 1.8.27-493ce0b is too old"),
        ({"haproxy": r"s/\+(LUA|NS) /-\1 /g"}, "built without Lua, namespaces;"),
        ({"haproxy": r"s/\+(PCRE2?|OPENSSL) /-\1 /g"}, "built without OpenSSL, PCRE;"),
        ({"ip": "s/.*/BusyBox v1.36.1/"}, "ip gives no version of iproute2"),
        ({"ss": None}, "ss is not on PATH; install iproute2"),
        ({"ovs-ofctl": r"1s/\S+$/2.9.8/"}, "ovs-ofctl 2.9.8 is too old"),
    ],
)
@pytest.mark.parametrize("hypervisor", [True, False])
def test_a_fault_is_named_and_fails_only_a_hypervisor(check, edits, words, hypervisor):
    status, out, err = check(edits, hypervisor)
    assert (status, err.count("\n")) == ((1, 1) if hypervisor else (0, 0))
    assert words in (err if hypervisor else out)


def test_an_old_library_is_a_fault(check, monkeypatch):
    monkeypatch.setattr(ovs.version, "VERSION", "2.17.9")
    status, _, err = check({})
    assert status == 1
    assert "the ovs library 2.17.9 is too old" in err


def test_what_the_agent_does_not_run_fails_nothing(check):
    status, out, _ = check({"ovs-appctl": None, "ovn-controller": r"1s/\S+$/21.12.3/"})
    assert status == 0
    assert "note: ovs-appctl is not on PATH" in out
    assert "note: ovn-controller 21.12.3 is too old" in out


def test_versions_compare_as_numbers_and_ovn_is_optional(check):
    status, out, _ = check({"haproxy": r"1s/version \S+/version 2.10-dev3/", "ovn-controller": None})
    assert status == 0
    assert "ovn-controller" not in out
