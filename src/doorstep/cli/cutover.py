"""doorstep takeover, and doorstep cleanup"""

import argparse

from doorstep.cli import output
from doorstep.config.loader import ConfigSource
from doorstep.cutover.cleanup import clean_up
from doorstep.cutover.takeover import Orders, Takeover


def takeover(source: ConfigSource, arguments: argparse.Namespace) -> int:
    steps = Takeover(source.load(), Orders(arguments.start, arguments.stop, arguments.wait), output.say)
    if arguments.dry_run:
        steps.rehearse()
    else:
        steps.perform()
    return 0


def cleanup(source: ConfigSource, _: argparse.Namespace) -> int:
    settings = source.load()
    clean_up(settings, output.say)
    output.say(f"Nothing is left of the Doorstep with state_path {settings.state_path}.")
    return 0
