"""These helpers print, run programs, and read and write files."""

import os
import re
import subprocess
import sys
from subprocess import PIPE
from typing import Optional, Sequence, Tuple


class Failure(Exception):
    """The user sees this error as one line, without a traceback."""


def say(message: str) -> None:
    print(message, flush=True)


def warn(message: str) -> None:
    print("doorstep-guest: " + printable(message), file=sys.stderr, flush=True)


def printable(value: object) -> str:
    return "".join(character if character.isprintable() else "?" for character in str(value))


def first_match(pattern: str, text: str) -> Optional[str]:
    match = re.search(pattern, text)
    return match.group(1) if match else None


def run(command: Sequence[str], feed: str = "") -> Tuple[int, str, str]:
    # cloud-init and cron leave the sbin folders out of PATH.
    environment = dict(os.environ, PATH=os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin", LC_ALL="C")
    try:
        done = subprocess.run(command, input=feed.encode(), stdout=PIPE, stderr=PIPE, env=environment)
    except OSError as error:
        raise Failure(f"cannot run {command[0]}: {error.strerror}") from None
    return done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")


def output_of(*command: str) -> str:
    status, output, errors = run(command)
    if status:
        raise Failure(f"{' '.join(command)} failed: {' '.join(errors.split())}")
    return output


def read_text(path: str) -> Optional[str]:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except FileNotFoundError:
        return None


def write_if_changed(path: str, content: str, mode: int = 0o644) -> bool:
    changed = read_text(path) != content
    if changed:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path + ".new", "w", encoding="utf-8") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.chmod(path + ".new", mode)
        os.replace(path + ".new", path)
    return changed


def require_root(command: str) -> None:
    if os.geteuid():
        raise Failure(f"{command} needs root")
