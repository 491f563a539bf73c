"""The lab is sealed and leaves nothing behind, and its commands work."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lab.system import run, wait_until

ROOT = Path(__file__).parents[2]
SEALED = (sys.executable, "-m", "lab.seal", sys.executable)
A_HOST_THAT_WAITS = """
import signal
from lab.deployment import Deployment
from lab.site import Lab
Deployment(Lab(), "ovn").boot()
print("up", flush=True)
signal.pause()
"""


def footprint():
    processes = {path.name for path in Path("/proc").glob("[0-9]*")}
    return processes, {
        *os.listdir("/sys/class/net"),
        *Path("/proc/mounts").read_text().splitlines(),
        *os.listdir("/run/lab"),
    }


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_lab_leaves_nothing(number):
    before = footprint()
    command = [*SEALED, "-c", A_HOST_THAT_WAITS]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, start_new_session=True) as outer:
        assert outer.stdout.readline() == b"up\n"
        assert len(footprint()[0]) > len(before[0]) + 8
        # Ctrl-C goes to the terminal's whole group, and kill -9 to one process.
        (os.killpg if number == signal.SIGINT else os.kill)(outer.pid, number)
    wait_until(lambda: footprint()[0] <= before[0], "the lab's processes to end")
    assert footprint()[1] <= before[1]


def test_the_seal_has_no_route_and_the_lab_runs_nowhere_else():
    assert run(*SEALED[:3], "ip", "route", "show", "table", "main", cwd=ROOT).stdout == ""
    done = run("unshare", "--net", sys.executable, "-c", "from lab.site import Lab; Lab()", cwd=ROOT, check=False)
    assert "the lab runs only inside its seal" in done.stderr


def test_the_demo_shows_each_guest_its_own():
    lines = run(*SEALED, "-m", "lab.demo", cwd=ROOT, stdin=subprocess.DEVNULL).stdout.splitlines()
    answers = {line: lines[index + 1] for index, line in enumerate(lines) if "$ curl" in line}
    hostname, channel = (
        "curl -s http://169.254.169.254/latest/meta-data/hostname",
        "curl -s http://169.254.169.254:8080",
    )
    assert (answers[f"red$ {hostname}"], answers[f"blue$ {hostname}"]) == ("red", "blue")
    assert answers[f"red$ {channel} || echo closed"].startswith("licensed to ")
    assert answers[f"blue$ {channel} || echo closed"] == "closed"
    assert answers["blue$ curl -s http://mirror.example.org/debian/Release"] == "Origin: the operator's mirror"
    assert any(line.startswith("System clock wrong by ") for line in lines)
    assert any("192.168.7.5/24" in line for line in lines)
    assert [line.partition("(")[2].partition(")")[0] for line in lines if "Refused" in line] == [
        "tokens",
        "user_data",
        "hop_limit",
    ]
    assert answers[f"container$ {hostname}"] == "red"


def test_a_short_soak_holds():
    output = run(*SEALED, "-m", "lab.soak", "--driver=ovn", "--seconds=4", "--cycles=3", cwd=ROOT, timeout=800).stdout
    assert "| Wrong answers | 0 |" in output
