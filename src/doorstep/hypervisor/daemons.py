"""Start and stop HAProxy and the responder, which outlive the agent that started them."""

import contextlib
import logging
import os
import pwd
import re
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from doorstep.common import syscalls
from doorstep.common.contracts import paths
from doorstep.common.errors import HostError, InputError
from doorstep.hypervisor import commands
from doorstep.hypervisor.state import StateDirectory, peer_credentials

LOG = logging.getLogger(__name__)
_MOST_DESCRIPTORS = 262144
_MARK = "DOORSTEP_SERVICE"
_MOST_RESTART_SECONDS = 5.0
# New requests wait while a program finishes its old ones.
_FINISH_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class Program:
    name: str
    control_socket: str
    # The command runs in the state folder.
    command: Callable[[], list[str]]
    # This ends it without failing a request.
    gentle_signal: int = signal.SIGTERM
    variables: tuple[tuple[str, str], ...] = ()


HAPROXY = Program(
    "haproxy",
    paths.HAPROXY_SOCKET,
    lambda: [
        commands.find("haproxy"),
        "-W",
        "-S",
        f"unix@{paths.HAPROXY_SOCKET},mode,600",
        "-f",
        paths.HAPROXY_CONFIG,
    ],
    signal.SIGUSR1,
)
RESPONDER = Program(
    "responder",
    paths.RESPONDER_SOCKET,
    lambda: [sys.executable, "-P", "-m", "doorstep.responder"],
    # It speaks no TLS, but aiohttp would keep 2 MiB of the system's CAs.
    variables=(("SSL_CERT_FILE", os.devnull),),
)


def unprivileged_user(name: str | None) -> pwd.struct_passwd:
    for candidate in [name] if name else ["doorstep", "nobody"]:
        with contextlib.suppress(KeyError):
            if (user := pwd.getpwnam(candidate)).pw_uid == 0:
                raise InputError(f"[doorstep] user: {candidate!r} is root")
            return user
    raise InputError(f"[doorstep] user: there is no account named {name or 'nobody'!r}")


def without_quotations(message: str) -> str:
    return re.sub(r"'[^']*'|<[^>]*>", "'...'", message)


def descriptor_limit() -> int:
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], _MOST_DESCRIPTORS)


def runs_replaced_code(pid: int | None) -> bool:
    """Say whether the process's program, or one of its libraries, has been replaced on disk since it started."""
    try:
        mappings = Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return False
    # Code that is made at run time also shows as deleted, but no file has taken its place.
    deleted = re.findall(rb"^\S+ r-xp \S+ \S+ \S+ +(/.*) \(deleted\)$", mappings, re.MULTILINE)
    return any(map(os.path.isfile, deleted))


class Mark:
    """A variable in its environment tells a process that Doorstep started, where a lock cannot."""

    def __init__(self, name: str, directory: StateDirectory) -> None:
        self._value = f"{name} {directory.usual}"

    def environment(self) -> dict[str, str]:
        return {**{key: value for key, value in os.environ.items() if key != "NOTIFY_SOCKET"}, _MARK: self._value}

    def processes(self) -> set[int]:
        return {int(name) for name in os.listdir("/proc") if name.isdigit() and self._is_on(int(name))}

    def end_processes(self, among: Iterable[int] | None = None) -> None:
        for pid in self.processes() if among is None else among:
            with contextlib.suppress(OSError), open(syscalls.pidfd_open(pid), "rb", buffering=0) as handle:
                # The number may have passed to another process before it was opened.
                if self._is_on(pid):
                    syscalls.pidfd_send_signal(handle.fileno(), signal.SIGKILL)
                    select.select([handle], [], [], 1)

    def _is_on(self, pid: int) -> bool:
        return _mark_on(pid) == self._value


def end_marked(directory: StateDirectory, sparing: Iterable[Program] = ()) -> None:
    """End every process that any release of Doorstep started for this folder."""
    marks = {_mark_on(int(name)).partition(" ") for name in os.listdir("/proc") if name.isdigit()}
    names = {name for name, _, folder in marks if folder == str(directory.usual)}
    for name in names.difference(each.name for each in sparing):
        Mark(name, directory).end_processes()


def _mark_on(pid: int) -> str:
    with contextlib.suppress(OSError):
        if found := re.search(rf"(?:^|\0){_MARK}=([^\0]*)", os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes())):
            return found[1]
    return ""


class Daemon:
    """A program runs for as long as it holds its lock, which it inherits from whoever starts it."""

    def __init__(self, program: Program, directory: StateDirectory) -> None:
        self.program, self._directory = program, directory
        self._child: subprocess.Popen[bytes] | None = None
        self._mark = Mark(program.name, directory)
        self._failed_starts = 0
        self._started_at = 0.0
        self._last_words = ""
        self.starts = 0

    def is_running(self) -> bool:
        if self._child:
            self._child.poll()
        return self._directory.is_running(self.program.name)

    def confirm(self) -> None:
        """It has answered, so its next death is not a failure to start."""
        self._failed_starts, self._last_words = 0, ""

    def failure(self) -> str | None:
        """Say why the program did not start, unless it has answered or stayed up since."""
        if self._failed_starts and not self.is_running():
            self._last_words = self.last_words() or "it said nothing"
        elif time.monotonic() > self._started_at + 2 * _MOST_RESTART_SECONDS:
            self._last_words = ""
        return f"{self.program.name} does not start: {self._last_words}" if self._last_words else None

    def start(self) -> None:
        """Start the program unless it is running. One that keeps failing is tried ever less often."""
        if time.monotonic() < self._started_at + min(self._failed_starts**2 / 10, _MOST_RESTART_SECONDS):
            return
        # This keeps the last attempt's words, whose log is about to be replaced.
        self.failure()
        lock = self._directory.lock(self.program.name)
        if lock is None:
            return
        LOG.info("starting %s", self.program.name)
        self._started_at = time.monotonic()
        self._failed_starts += 1
        self._end_strays()
        try:
            with open(self._open_log(), "wb") as log:
                self._child = subprocess.Popen(
                    self.program.command(),
                    cwd=self._directory.path,
                    env=self._environment(),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock],
                    start_new_session=True,
                )
            self.starts += 1
        finally:
            os.close(lock)

    def become(self) -> None:
        """Replace this process with the program, for a service manager that runs it on its own."""
        # Only services take this lock, so whoever holds the program's own is a copy that an agent started.
        os.set_inheritable(self._directory.acquire(f"{self.program.name}-service"), True)
        self.stop(gently=True)
        os.set_inheritable(self._directory.acquire(self.program.name), True)
        self._end_strays()
        os.chdir(self._directory.path)
        command = self.program.command()
        os.execve(command[0], command, self._environment())

    def _environment(self) -> dict[str, str]:
        return self._mark.environment() | dict(self.program.variables)

    def last_words(self) -> str:
        """Return the end of the program's log, without the times and process IDs that differ at each attempt."""
        lines = (self._directory.read(f"{self.program.name}.log") or b"").decode(errors="replace").splitlines()
        alerts = [line for line in lines if line.startswith("[ALERT]")]
        words = re.sub(r"^\[\w+\] +\(\d+\) : |^[-\d]+ [:,\d]+ ", "", "\n".join(alerts[:3] or lines[-1:]), flags=re.M)
        # What HAProxy quotes from a line of its configuration may be a secret.
        return " ".join((without_quotations(words) if "parsing [" in words else words).split())[:600]

    def pid(self) -> int | None:
        """Return None if the program does not run, or runs in another container."""
        try:
            with self._directory.connect(self.program.control_socket, 1.0) as connection:
                return peer_credentials(connection)[0] or None
        except OSError:
            return None

    def stop(self, gently: bool = False) -> None:
        if gently and (pid := self.pid()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, self.program.gentle_signal)
            deadline = time.monotonic() + _FINISH_SECONDS
            while self.is_running() and time.monotonic() < deadline:
                time.sleep(0.01)
        deadline = time.monotonic() + 5
        signalled = None
        while self.is_running():
            if time.monotonic() > deadline:
                raise HostError(f"{self.program.name} does not stop; if it runs as its own service, stop that")
            if (pid := self.pid()) and pid != signalled:
                signalled = pid
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
            time.sleep(0.01)

    def _end_strays(self) -> None:
        """End a copy whose lock was deleted or moved with the state folder. It would serve stale tables."""
        self._mark.end_processes()

    def _open_log(self) -> int:
        path = self._directory.path / f"{self.program.name}.log"
        try:
            with contextlib.suppress(FileNotFoundError):
                path.replace(f"{path}.old")
            return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError:
            # A full disk must not keep a service down.
            return os.open(os.devnull, os.O_WRONLY)
