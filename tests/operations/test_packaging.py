"""The units, the generated files, the wheel, and the three processes in containers of their own."""

import re
import runpy
import shutil
import sys
import sysconfig
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest

from doorstep import __version__
from doorstep.common.config.loader import ConfigSource
from doorstep.guest.join import single_file
from doorstep.hypervisor import netns
from lab import agent
from lab.deployment import Deployment
from lab.openstack.venvs import NEUTRON
from lab.system import run, wait_until
from lab.traffic import Poller

ROOT = Path(__file__).parents[2]
UNITS = ROOT / "packaging/systemd"
UV = Path(sys.executable).with_name("uv")


def test_systemd_accepts_the_units(tmp_path):
    for unit in UNITS.iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("/usr/local/bin/doorstep", str(agent.COMMAND)))
    done = run("systemd-analyze", "verify", *tmp_path.iterdir())
    assert "doorstep" not in done.stdout + done.stderr


def test_generated_files_are_current():
    for path, content in runpy.run_path(str(ROOT / "packaging/generate.py"))["files"]().items():
        assert path.read_text() == content, f"{path.name} is stale: run ./run generate"


def test_the_samples_values_are_the_defaults(tmp_path):
    filled, empty = tmp_path / "filled.conf", tmp_path / "empty.conf"
    filled.write_text(re.sub(r"^#(?=\w)", "", run(agent.COMMAND, "sample-config").stdout, flags=re.MULTILINE))
    empty.write_text("")
    assert ConfigSource([filled]).load() == ConfigSource([empty]).load()


def confined(role):
    """With no more than its unit allows of capabilities."""
    allowed = re.search(r"^CapabilityBoundingSet=(.*)", (UNITS / f"doorstep-{role}.service").read_text(), re.MULTILINE)
    capabilities = ",".join(f"+{name.removeprefix('CAP_').lower()}" for name in allowed[1].split())
    return "setpriv", "--no-new-privs", f"--bounding-set=-all,{capabilities}", agent.COMMAND, role


def test_the_agents_capabilities_are_enough_to_run_all_three(lab):
    site = Deployment(lab, "ovn", start=False)
    site.host.daemon("doorstep", *confined("agent"), "--config-file", site.doorstep.config_file)
    port = site.boot()
    wait_until(lambda: site.doorstep.status()["healthy"], "the host to be healthy")
    assert port.guest.request("/openstack").status == 200


def test_restarting_the_agents_container_stops_nothing(lab):
    site = Deployment(lab, "ovs", start=False, manage_services=False)
    # What a container runtime asks of the host, for a volume with shared propagation.
    run("mount", "--make-shared", netns.DIRECTORY.resolve())
    own_namespaces = "unshare", "--pid", "--mount", "--mount-proc", "--kill-child", "--propagation", "unchanged"
    containers = {
        role: site.host.daemon(
            f"doorstep-{role}", *own_namespaces, *confined(role), "--config-file", site.doorstep.config_file
        )
        for role in ("proxy", "responder", "agent")
    }
    port = site.boot()
    wait_until(lambda: site.doorstep.status()["healthy"], "the host to be healthy")
    services = site.pids("haproxy", "responder")
    with Poller(port.guest, port.instance_id) as poller:
        containers["agent"].stop()
        wait_until(lambda: not site.state.is_running("agent"), "the agent's container to end")
        containers["agent"].start()
        poller.wait_for_more()
        assert site.boot().guest.request("/openstack").status == 200
    assert (poller.failures, poller.wrong) == ([], [])
    assert site.pids("haproxy", "responder") == services

    site.doorstep.configure(access_log=lab.directory / "access.log")
    assert containers["responder"].process.wait(30) == 0
    containers["responder"].start()
    wait_until(lambda: site.doorstep.status()["healthy"], "the new responder")

    refusal = site.host.run(
        *own_namespaces, agent.COMMAND, "cleanup", "--config-file", site.doorstep.config_file, check=False
    )
    assert "stop its container first" in refusal.stderr
    assert port.guest.request("/openstack").status == 200


def test_a_service_refuses_to_run_beside_an_agent_that_manages_it(tmp_path):
    (tmp_path / "empty.conf").write_text("")
    done = run(agent.COMMAND, "proxy", "--config-dir", tmp_path, check=False)
    assert (done.returncode, "manage_services = false" in done.stderr) == (1, True)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_serves_without_the_checkout(lab, monkeypatch, origin):
    source, venv = lab.folder("source"), lab.directory / "venv"
    for name in ("src", "packaging"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore", *(path.name for path in ROOT.glob("LICEN[CS]E*"))):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    # There is no network, so the dependencies are borrowed. Their own .pth files, and so the checkout, are not.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = "--offline", "--no-cache", "--no-build-isolation", "--python", venv / "bin/python"
    if origin == "wheel":
        run(UV, "build", "--wheel", *offline, cwd=source)
        [wanted] = source.glob("dist/*.whl")
    else:
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
            run("git", "-c", "user.name=Test", "-c", "user.email=test@example.org", *words, cwd=source)
        wanted = f"git+file://{source}"
    run(UV, "pip", "install", "--no-deps", *offline, wanted, cwd=lab.directory)
    shutil.rmtree(source)

    monkeypatch.chdir(lab.directory)
    monkeypatch.setattr(agent, "COMMAND", venv / "bin/doorstep")
    assert run(venv / "bin/python", "-c", "import doorstep; print(doorstep.__file__)").stdout.startswith(str(venv))
    # The wheel is built with no history, so it keeps the checkout's version.
    version = re.escape(__version__) if origin == "wheel" else r"0\.\d+\.1\+g[0-9a-f]{7}"
    assert re.fullmatch(f"doorstep {version}\n", run(agent.COMMAND, "--version").stdout)
    assert (venv / "share/doorstep/systemd/doorstep-agent.service").exists()
    site = Deployment(lab, "ovs")
    port = site.boot()
    assert port.guest.request("/doorstep/v1/guest").body == single_file().encode()
    for words in (["check"], ["status"], ["trace", port.id], ["cleanup"]):
        site.doorstep.command(*words, check=True)


@pytest.mark.parametrize("is_archive", [False, True])
def test_neutrons_wheel_has_the_entry_points_and_none_of_the_agents_libraries(tmp_path, is_archive):
    source = tmp_path / "source.tar.gz" if is_archive else ROOT / "packaging/neutron"
    if is_archive:
        run(sys.executable, ROOT / "packaging/neutron_archive.py", source)
    offline = "--offline", "--no-cache", "--no-build-isolation", "--python", sys.executable
    run(UV, "pip", "install", "--no-deps", *offline, "--target", tmp_path, source)
    [found] = Distribution.discover(path=[str(tmp_path)])
    assert found.requires == [each for each in distribution("doorstep").requires if each.startswith("msgspec")]
    points = {each for each in distribution("doorstep").entry_points if each.group != "console_scripts"}
    assert set(found.entry_points) == points

    script = (
        "import sys, doorstep.neutron.server.plugin, doorstep.neutron.l2.extension, doorstep.osc.commands;"
        "print(doorstep.__file__, doorstep.__version__, {'aiohttp', 'uvloop'} & set(sys.modules))"
    )
    loaded = run(NEUTRON.program("python"), "-c", script, env=NEUTRON.env | {"PYTHONPATH": str(tmp_path)}, timeout=280)
    assert loaded.stdout == f"{tmp_path}/doorstep/__init__.py {found.version} set()\n"
    assert (tmp_path / "doorstep/neutron/migrations/versions/EXPAND_HEAD").exists()
