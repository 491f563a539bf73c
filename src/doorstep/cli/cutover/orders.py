"""Run the operator's commands that start one agent and stop the other."""

import shlex
import subprocess
from collections.abc import Callable

from doorstep.common.errors import HostError, InputError
from doorstep.hypervisor import commands


class Orders:
    def __init__(self, start: str | None, stop: str | None, seconds: float, say: Callable[[str], None]) -> None:
        self.start, self.stop = _words("--start", start), _words("--stop", stop)
        # Each step may take this long.
        self.seconds, self.say = seconds, say

    def run(self, words: list[str], consequence: str) -> None:
        """If the command fails, the error ends with `consequence`."""
        self.say(f"running {shlex.join(words)}")
        try:
            status = subprocess.run(words, stdin=subprocess.DEVNULL, timeout=self.seconds or None).returncode
        except subprocess.TimeoutExpired:
            raise HostError(f"{words[0]} did not return in time; {consequence}") from None
        if status:
            raise HostError(f"{words[0]} exited with status {status}; {consequence}")


def _words(option: str, command: str | None) -> list[str]:
    try:
        words = shlex.split(command or "")
        if words:
            commands.find(words[0])
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None
    except HostError:
        raise InputError(f"{option}: there is no program {words[0]!r}") from None
    return words
