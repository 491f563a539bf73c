"""Run `doorstep agent`."""

import argparse
import gc
import logging
import os
import sys

from doorstep.agent.loop import Agent, RestartError
from doorstep.common.config.loader import ConfigSource


def run(source: ConfigSource, _: argparse.Namespace) -> int:
    # A pass makes thousands of values that hold no cycle. By default the collector would go over them many times.
    gc.set_threshold(20_000)
    agent = Agent(source)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("doorstep").setLevel(logging.DEBUG if agent.progress.settings.debug else logging.INFO)
    try:
        agent.run()
    except RestartError as error:
        logging.warning("%s; starting afresh", error)
        os.execv(sys.executable, sys.orig_argv)
    return 0
