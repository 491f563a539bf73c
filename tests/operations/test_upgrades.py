"""Versions, and the processes that an update must replace. `./run deploy` does the same under systemd."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from doorstep.hypervisor import drain
from lab import agent
from lab.deployment import Deployment
from lab.system import has_ended, run, wait_until
from lab.traffic import Poller
from packaging.version import Version

ROOT = Path(__file__).parents[2]


def git(folder, *words):
    run("git", "-c", "user.name=Test", "-c", "user.email=test@example.org", *words, cwd=folder)


def version_in(folder, check=True):
    return run(sys.executable, folder / "packaging/version.py", check=check)


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "clone"
    (folder / "packaging").mkdir(parents=True)
    shutil.copy(ROOT / "packaging/version.py", folder / "packaging")
    (folder / "file").write_text("0")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        git(folder, *words)
    return folder


def test_each_commit_is_newer_than_the_last_and_an_edit_shows(clone):
    versions = [Version("0.1.0")]
    for number in range(1, 12):
        committed = version_in(clone).stdout
        versions.append(Version(committed))
        (clone / "file").write_text(str(number))
        assert Version(version_in(clone).stdout) != versions[-1]
        git(clone, "commit", "-qam", "Next")
    assert versions == sorted(set(versions))


def test_a_source_that_cannot_know_its_version_says_so(clone, tmp_path):
    git(clone, "commit", "-q", "--allow-empty", "-m", "Next")
    git(tmp_path, "clone", "-q", "--depth=1", f"file://{clone}", "shallow")
    assert "--unshallow" in version_in(tmp_path / "shallow", check=False).stderr
    shutil.rmtree(clone / ".git")
    assert "build from a full clone" in version_in(clone, check=False).stderr


def test_a_restart_replaces_an_updated_haproxy_and_only_then(lab):
    site = Deployment(lab, "ovs", start=False)
    program = lab.folder("bin") / "haproxy"
    env = {"PATH": f"{program.parent}:{os.environ['PATH']}"}

    def update():
        Path(shutil.copy(shutil.which("haproxy"), program.with_name("new"))).replace(program)

    def restart(meanwhile=lambda: None):
        site.doorstep.stop()
        meanwhile()
        site.doorstep.start(env=env)
        return site.haproxy.processes().current

    update()
    site.doorstep.start(env=env)
    port = site.boot()
    with Poller(port.guest, port.instance_id, timeout=60) as poller:
        worker = site.haproxy.processes().current
        assert restart() == worker
        assert os.readlink(f"/proc/{restart(update)}/exe") == str(program)
        poller.wait_for_more()
    assert (poller.failures, poller.wrong) == ([], [])


def test_services_take_the_place_of_the_agents_own_copies(lab):
    site = Deployment(lab, "ovs")
    port = site.boot()
    old, config = site.pids("haproxy", "responder"), ("--config-file", site.doorstep.config_file)
    site.doorstep.stop()
    site.doorstep.configure(manage_services=False)
    site.doorstep.start()
    services = [site.host.daemon(role, agent.COMMAND, role, *config) for role in ("proxy", "responder")]
    wait_until(lambda: all(map(has_ended, old)), "the old copies to end", 120)
    wait_until(lambda: site.doorstep.status()["healthy"], "the services to serve", 120)
    assert port.guest.request("/doorstep/v1/channels", timeout=60).status == 200
    assert "already running" in site.doorstep.command("proxy").stderr
    assert all(service.running for service in services)


def test_a_stopping_proxy_finishes_its_connections_and_leaves_new_ones_to_the_next(lab):
    site = Deployment(lab, "ovs", start=False, manage_services=False)
    config = "--config-file", site.doorstep.config_file
    proxy, _ = (site.host.daemon(role, agent.COMMAND, role, *config) for role in ("proxy", "responder"))
    site.doorstep.start()
    port = site.boot()
    accepted = port.guest.http(timeout=60)
    drain.silence_listeners(site.haproxy.processes().current)
    accepted.request("GET", "/openstack")
    assert accepted.getresponse().status == 200
    accepted.close()
    with pytest.raises(TimeoutError):
        port.guest.connect(timeout=0.5)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(port.guest.request, "/openstack", timeout=200)
        site.doorstep.command("proxy", "--stop", check=True)
        proxy.process.wait(60)
        proxy.start()
        assert waiting.result().status == 200


def test_cleanup_empties_a_state_folder_that_is_a_volume(lab):
    site = Deployment(lab, "ovs", start=False)
    site.state.create()
    run("mount", "--bind", site.state.path, site.state.path)
    site.doorstep.start()
    site.doorstep.command("cleanup", check=True)
    assert list(site.state.path.iterdir()) == []
    run("umount", site.state.path)
