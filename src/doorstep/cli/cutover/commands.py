"""Run `doorstep takeover` and `doorstep cleanup`."""

import argparse

from doorstep.cli import output
from doorstep.cli.cutover.cleanup import clean_up
from doorstep.cli.cutover.takeover import Orders, Takeover
from doorstep.common.config.loader import ConfigSource


def takeover(source: ConfigSource, arguments: argparse.Namespace) -> int:
    steps = Takeover(source.load(), Orders(arguments.start, arguments.stop, arguments.wait), output.say)
    if arguments.dry_run:
        steps.describe()
    else:
        steps.perform()
    return 0


def cleanup(source: ConfigSource, _: argparse.Namespace) -> int:
    settings = source.load()
    clean_up(settings, output.say)
    output.say(f"Nothing is left of the Doorstep with state_path {settings.state_path}.")
    return 0
