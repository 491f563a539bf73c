"""The DevStack plugin's phases, against a lab host. Small functions stand in for DevStack's own."""

import configparser
import sys
from pathlib import Path

import pytest

from lab.agent import SECRET
from lab.deployment import Deployment
from lab.openstack.venvs import CHECKOUT
from tests.system.support import who

DEVSTACK = r"""
set -e
enable_service() { :; }; disable_service() { :; }; is_service_enabled() { :; }; stop_process() { :; }
sudo() { "$@"; }
neutron_service_plugin_class_add() { Q_SERVICE_PLUGIN_CLASSES+=",$1"; }
iniset() { printf '[%s]\n%s = %s\n' "$2" "$3" "$4" >>"$1"; }
iniget() { echo qos; }
run_process() { exec $2; }
source "$0/devstack/settings"
source "$0/devstack/plugin.sh" "$@"
"""


def options(path, section):
    parser = configparser.ConfigParser(strict=False)
    parser.read(path)
    return dict(parser[section])


@pytest.mark.parametrize("driver", ["ovn", "ovs"])
def test_its_phases_configure_start_and_remove_an_agent_that_serves(lab, driver):
    site, folder = Deployment(lab, driver, start=False), lab.folder("stack")
    files = {name: folder / name for name in ("DOORSTEP_CONF", "NOVA_CONF", "NEUTRON_CONF", "Q_PLUGIN_CONF_FILE")}
    files["NOVA_CONF"].touch()
    env = {"DOORSTEP_VENV": Path(sys.executable).parents[1], "SERVICE_HOST": lab.address, "SERVICE_PASSWORD": SECRET}
    env |= {"DOORSTEP_NOVA_PORT": site.nova.port, "STACK_USER": "root", "Q_SERVICE_PLUGIN_CLASSES": "router"}
    # The lab's switch and state folder are not in their usual places.
    env |= {"Q_AGENT": driver, "OVS_RUNDIR": site.host.directory, "OS_DEFAULT__STATE_PATH": site.doorstep.state_path}
    env, phase = {name: str(value) for name, value in (env | files).items()}, ("bash", "-c", DEVSTACK, CHECKOUT)
    site.host.run(*phase, "stack", "post-config", env=env)
    assert options(files["NEUTRON_CONF"], "DEFAULT") == {"service_plugins": "router,doorstep"}
    assert options(files["NOVA_CONF"], "neutron")["metadata_proxy_shared_secret"] == SECRET
    expected = {"ovn": ("ovn", {"ovn_metadata_enabled": "True"}), "ovs": ("agent", {"extensions": "qos,doorstep"})}
    assert options(files["Q_PLUGIN_CONF_FILE"], expected[driver][0]) == expected[driver][1]
    agent = site.host.daemon("devstack-doorstep", *phase, "stack", "extra", env=env)
    port = site.boot()
    assert who(port.guest) == port.instance_id
    agent.stop()
    site.host.run(*phase, "unstack", env=env)
    assert "br-doorstep" not in site.host.vsctl("list-br")
