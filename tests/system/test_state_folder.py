"""Root's files never stay in a folder that another account owns, and what is stored there moves along."""

import os
import pwd
from pathlib import Path

import pytest

from lab.backends import Echo
from lab.deployment import Deployment
from lab.guards import token_of
from lab.system import run, wait_until
from lab.traffic import META_DATA, PASSWORD
from tests.system.support import echoes, who

OTHER = pwd.getpwnam("daemon").pw_uid
REFUGES = Path("/var/lib/doorstep")


@pytest.fixture
def var_lib(lab):
    """Gives the seal an empty /var/lib of its own."""
    run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/var/lib")
    lab.on_close(lambda: run("umount", "--lazy", "/var/lib"))
    return Path("/var/lib")


def serving(lab, state_path):
    state_path.mkdir(exist_ok=True)
    site = Deployment(lab, "ovs", sections={"DEFAULT": {"state_path": state_path}})
    site.set_channels(echo={"protocol": "tcp", "port": 7, "backends": [Echo(lab)], "networks": ["*"]})
    port = site.boot()
    # Its requests go through the responder too.
    site.cloud.add_subport(port, site.cloud.network(), 3)
    return site, port


def assert_moved(site, port, state_path):
    assert site.state.path.parent == REFUGES and not (state_path / "doorstep").exists()
    assert all(each.lstat().st_uid == 0 for each in (site.state.path, *site.state.path.iterdir()))
    assert who(port.guest) == port.instance_id and who(site.boot().guest)
    wait_until(lambda: site.doorstep.status()["healthy"], "the host to be healthy")


@pytest.mark.parametrize("where", ["the same file system", "another file system"])
def test_a_host_whose_state_path_is_neutrons_moves_at_its_upgrade(lab, var_lib, where):
    state_path = var_lib / "neutron" if "same" in where else lab.directory / "neutron"
    site, port = serving(lab, state_path)
    site.doorstep.stop()
    os.chown(state_path, OTHER, -1)
    assert site.doorstep.port(port.id)["slots"]
    # The last good channels must come along.
    site.channels_file.write_text("broken")
    site.doorstep.start()
    assert echoes(port.guest.connect(7))
    site.set_channels()
    assert_moved(site, port, state_path)
    site.doorstep.command("cleanup", check=True)
    assert not REFUGES.exists() and not site.pids()


def test_passwords_and_the_key_for_session_tokens_move_to_another_file_system(lab, var_lib):
    state_path, instances = lab.folder("neutron"), lab.folder("instances")
    defaults = {"state_path": state_path, "metadata_proxy_shared_secret": ""}
    site = Deployment(lab, "ovs", metadata_dir=instances, sections={"DEFAULT": defaults})
    port = site.boot()
    (instances / port.instance_id).mkdir()
    (instances / port.instance_id / "instance.toml").write_text("")
    token = token_of(port.guest)
    assert port.guest.request(PASSWORD, "POST", b"c2VjcmV0").status == 200
    site.doorstep.stop()
    os.chown(state_path, OTHER, -1)
    site.doorstep.start()
    site.wait_served(port)
    assert site.state.path.parent == REFUGES
    password, with_token = port.guest.request(PASSWORD), port.guest.request(META_DATA, headers=token)
    assert (password.body, with_token.status) == (b"c2VjcmV0", 200)
    assert port.guest.request(PASSWORD, "POST", b"second").status == 409
    assert site.doorstep.command("password show", port.instance_id).stdout == "c2VjcmV0\n"


@pytest.mark.parametrize("agent", ["running", "stopped"])
def test_a_recursive_chown_of_state_path_is_undone_and_nothing_from_it_is_trusted(lab, var_lib, agent):
    state_path, victim = var_lib / "neutron", lab.directory / "victim"
    site, port = serving(lab, state_path)
    victim.write_text("untouched")
    master = site.pids("haproxy")[0]
    if agent == "stopped":
        site.doorstep.stop()
    run("chown", "-R", "daemon:daemon", state_path)
    if agent == "stopped":
        (state_path / "doorstep/haproxy.cfg.candidate.new").symlink_to(victim)
        (state_path / "doorstep/channels.v1.toml").write_text("# planted")
        site.doorstep.start()
    wait_until(lambda: site.state.refuge.exists() and site.is_ready(port), "the move", 60)
    assert echoes(port.guest.connect(7)) and master not in site.pids("haproxy")
    assert victim.read_text() == "untouched" and b"planted" not in site.state.read("channels.v1.toml")
    assert_moved(site, port, state_path)
