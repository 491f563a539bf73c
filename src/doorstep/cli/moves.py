"""Run `doorstep takeover`, `doorstep rollback` and `doorstep cleanup`."""

import argparse
import contextlib
import signal

from doorstep.cli import output
from doorstep.cli.cutover import units
from doorstep.cli.cutover.cleanup import clean_up
from doorstep.cli.cutover.orders import Orders
from doorstep.cli.cutover.rollback import hand_back
from doorstep.cli.cutover.takeover import Takeover
from doorstep.cli.rehearsal.command import rehearse
from doorstep.common.config.loader import ConfigSource
from doorstep.common.config.settings import Settings


def takeover(source: ConfigSource, arguments: argparse.Namespace) -> int:
    _outlive_terminal()
    settings, orders = source.load(), Orders(arguments.start, arguments.stop, arguments.wait, _say)
    steps = Takeover(settings, orders, lambda: rehearse(settings), arguments.allow_loss)
    if arguments.dry_run:
        steps.describe()
    else:
        steps.perform()
    return 0


def rollback(source: ConfigSource, arguments: argparse.Namespace) -> int:
    _outlive_terminal()
    settings, orders = source.load(), Orders(arguments.start, arguments.stop, arguments.wait, _say)
    hand_back(settings, orders)
    return _remove(settings)


def cleanup(source: ConfigSource, _: argparse.Namespace) -> int:
    _outlive_terminal()
    return _remove(source.load())


def _outlive_terminal() -> None:
    """A move that stopped halfway would leave two agents, or none."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        output.say(line)


def _remove(settings: Settings) -> int:
    clean_up(settings, _say)
    output.say(f"Nothing is left of the Doorstep with state_path {settings.state_path}.")
    if enabled := units.enabled():
        output.warn(f"Doorstep will start again at the next boot; run `systemctl disable {' '.join(enabled)}`")
    return 0
