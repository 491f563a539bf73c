"""doorstep status"""

import argparse
import json

from doorstep.config import state
from doorstep.config.loader import ConfigSource
from doorstep.config.state import StateDirectory


def run(source: ConfigSource, _: argparse.Namespace) -> int:
    directory = StateDirectory(source.load().state_path)
    try:
        with directory.connect(state.AGENT_SOCKET, 5) as connection, connection.makefile("rb") as answer:
            report = json.load(answer)
    except (OSError, ValueError):
        report = {"ports": [], "troubles": [{"code": "agent_down", "message": "the agent is not running"}]}
    print(json.dumps(report, indent=2))
    return 1 if report["troubles"] or not report["in_sync"] else 0
