"""Run `doorstep password show` and `doorstep password clear`."""

import argparse

from doorstep.cli import output
from doorstep.common.config.loader import ConfigSource
from doorstep.common.contracts import paths
from doorstep.common.errors import InputError
from doorstep.common.model import text
from doorstep.hypervisor.passwords import Passwords
from doorstep.hypervisor.state import StateDirectory


def show(source: ConfigSource, arguments: argparse.Namespace) -> int:
    passwords = _passwords(source)
    password = passwords.read(arguments.instance) if passwords else b""
    if not password:
        raise InputError(f"instance {text.shown(arguments.instance)} has posted no password to this host")
    # Some encoders fold base64 into lines.
    for line in password.decode(errors="replace").splitlines():
        output.say(line)
    return 0


def clear(source: ConfigSource, arguments: argparse.Namespace) -> int:
    if passwords := _passwords(source):
        passwords.clear(arguments.instance)
    return 0


def _passwords(source: ConfigSource) -> Passwords | None:
    settings = source.load()
    if not settings.metadata_dir:
        raise InputError("metadata_dir is not set, so Nova keeps the passwords")
    folder = StateDirectory(settings.state_path).locate(paths.PASSWORDS)
    return Passwords(folder) if folder.exists() else None
