"""neutron-openvswitch-agent without its watch for re-created physical bridges.

At start that watch can take br-meta for new, and the agent then deletes metadata_path's own flows.
"""

import runpy
import sys
from pathlib import Path

from neutron.agent.ovsdb.native.connection import OvsIdlMonitor

OvsIdlMonitor.start_bridge_monitor = lambda *_: None
runpy.run_path(str(Path(sys.executable).with_name("neutron-openvswitch-agent")), run_name="__main__")
