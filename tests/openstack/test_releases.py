"""The plugin and the extension refuse an old Neutron in one line, when Neutron's own loaders load them."""

import shutil

import pytest

from lab.openstack.venvs import NEUTRON
from lab.system import run

PLUGIN = """
from neutron import manager
manager.NeutronManager.load_class_for_provider("neutron.service_plugins", "doorstep")()
"""
EXTENSION = """
import types
from neutron.agent.l2 import l2_agent_extensions_manager as manager
options = types.SimpleNamespace(agent=types.SimpleNamespace(extensions=["doorstep"]))
extensions = manager.L2AgentExtensionsManager(options)
extensions.initialize(None, "ovs", object())
extensions.handle_port(None, {"port_id": "1"})
extensions.delete_port(None, {"port_id": "1"})
"""


@pytest.mark.parametrize(("script", "status"), [(PLUGIN, 1), (EXTENSION, 0)], ids=["plugin", "extension"])
def test_an_old_neutron_is_refused(tmp_path, script, status):
    (installed,) = NEUTRON.path.glob("lib/*/site-packages/neutron-[0-9]*.dist-info")
    relabelled = shutil.copytree(installed, tmp_path / "neutron-25.2.3.dist-info")
    (relabelled / "METADATA").write_text("Name: neutron\nVersion: 25.2.3\n")
    env = NEUTRON.env | {"PYTHONPATH": f"{tmp_path}:{NEUTRON.env['PYTHONPATH']}"}
    done = run(NEUTRON.program("python"), "-c", script, env=env, check=False)
    (line,) = [line for line in done.stderr.splitlines() if "doorstep" in line]
    assert "needs Neutron 26 (OpenStack 2025.1) or later, and this is Neutron 25.2.3" in line
    assert (done.returncode, "Traceback" in done.stderr) == (status, False)
