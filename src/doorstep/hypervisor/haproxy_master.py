"""HAProxy's master socket reaches every worker, old ones too."""

import csv
import re
import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from doorstep.common.contracts import lease, paths
from doorstep.common.errors import HostError
from doorstep.hypervisor.state import StateDirectory

# A command with its payload must fit the master's buffer.
_PAYLOAD_BYTES = 12000
# In a command, ";" starts another and a blank line ends a payload.
_PLAIN = re.compile(r"[A-Za-z0-9._:/|,*-]+")


class UnknownMapError(HostError):
    """The worker's configuration has no such map."""


@dataclass(frozen=True, slots=True)
class Processes:
    master: int
    reloads: int
    current: int | None
    old: tuple[int, ...]

    @property
    def workers(self) -> tuple[int, ...]:
        return self.old if self.current is None else (self.current, *self.old)


class Master:
    def __init__(self, directory: StateDirectory, timeout: float = 3.0) -> None:
        self._directory, self._timeout = directory, timeout

    def ask(self, command: str, worker: int | None = None) -> str:
        line = command if worker is None else f"@!{worker} {command}"
        try:
            with self._directory.connect(paths.HAPROXY_SOCKET, self._timeout) as connection:
                connection.sendall(f"{line}\n".encode())
                connection.shutdown(socket.SHUT_WR)
                with connection.makefile("rb") as answer:
                    return answer.read().decode(errors="replace").strip()
        except OSError as error:
            raise HostError(f"HAProxy does not answer: {error.strerror or error}") from None

    def processes(self) -> Processes:
        listing = self.ask("show proc")
        master = re.search(r"^(\d+) +master +(\d+) ", listing, re.MULTILINE)
        if master is None:
            raise HostError("HAProxy's master is starting or reloading")
        # From version 3.1, the worker that outlives a failed reload is listed as old, though it serves on.
        found = re.findall(r"^(\d+) +worker +(\d+) ", listing, re.MULTILINE)
        workers = [int(pid) for pid, _ in sorted(found, key=lambda worker: int(worker[1]))]
        return Processes(int(master[1]), int(master[2]), next(iter(workers), None), tuple(workers[1:]))

    def statistics(self, section: str = "-1", backends_only: bool = False) -> list[dict[str, str]]:
        """Return one row for each frontend, backend and server of the current worker, or of one section."""
        rows = list(
            csv.DictReader(
                self.ask(f"@1 show stat {section} {2 if backends_only else -1} -1").removeprefix("# ").splitlines()
            )
        )
        if not rows or "svname" not in rows[0]:
            raise HostError("HAProxy has no worker")
        return rows

    def set_checks(self, backend: str, servers: Iterable[str], is_on: bool) -> None:
        for server in servers:
            self.ask(f"@1 {'enable' if is_on else 'disable'} health {backend}/{server}")

    def counter(self, name: str) -> int:
        found = re.search(r"value=<(\d+)>", self.ask(f"@1 get var proc.{name}"))
        return int(found[1]) if found else 0

    def has_lease(self) -> bool:
        beat, listing = lease.beat(), self.ask(f"@1 show table {lease.TABLE}")
        if not listing.startswith("# table"):
            raise HostError("HAProxy has no worker that knows of the lease")
        return any(beat - 1 <= int(key) <= lease.beat() for key in re.findall(r" key=(\d+)", listing))

    def keys(self, worker: int, name: str) -> list[str]:
        return re.findall(r"^0x[0-9a-f]+ (\S+) ", self.ask(f"show map {name}", worker), re.MULTILINE)

    def edit_map(self, worker: int, name: str, old: Mapping[str, str], new: Mapping[str, str]) -> None:
        """`old` and `new` hold only the entries that differ."""
        for key in old.keys() - new.keys():
            self._order(worker, f"del map {name} {_plain(key)}")
        for key in old.keys() & new.keys():
            self._order(worker, f"set map {name} {_plain(key)} {_plain(new[key])}")
        for payload in _payloads({key: value for key, value in new.items() if key not in old}):
            self._order(worker, f"add map {name} <<\n{payload}")

    def replace_map(self, worker: int, name: str, entries: Mapping[str, str]) -> None:
        """Requests see the old map until they see all of the new."""
        answer = self.ask(f"prepare map {name}", worker)
        if (version := re.fullmatch(r"New version created: (\d+)", answer)) is None:
            kind = UnknownMapError if answer.startswith("Unknown map") else HostError
            raise kind(f"HAProxy worker {worker} did not take a new {name}")
        for payload in _payloads(entries):
            self._order(worker, f"add map @{version[1]} {name} <<\n{payload}")
        self._order(worker, f"commit map @{version[1]} {name}")

    def listeners_in_use(self, worker: int) -> dict[str, str]:
        """Return the channel that each PEER:PORT has reached."""
        return dict(re.findall(r" src=(\S+) fe=\S+ be=((?:tcp|http|dns)_\d\S+)", self.ask("show sess", worker)))

    def end_sessions(self, worker: int, peers: Sequence[tuple[str, int]]) -> None:
        wanted = {f"{peer}:{port}" for peer, port in peers}
        for session, source in re.findall(r"^(0x[0-9a-f]+): \S+ src=(\S+)", self.ask("show sess", worker), re.M):
            if source in wanted:
                self.ask(f"shutdown session {session}", worker)

    def _order(self, worker: int, command: str) -> None:
        # Neither the command nor its answer is quoted: both can hold a signature.
        if self.ask(command, worker):
            raise HostError(f"HAProxy worker {worker} refused to {' '.join(command.split()[:2])}")


def map_lines(entries: Mapping[str, str]) -> Iterator[str]:
    return (f"{_plain(key)} {_plain(value)}\n" for key, value in entries.items())


def _plain(word: str) -> str:
    if not _PLAIN.fullmatch(word):
        raise ValueError("unchecked text was about to reach an HAProxy map")
    return word


def _payloads(entries: Mapping[str, str]) -> Iterator[str]:
    payload = ""
    for line in map_lines(entries):
        if len(payload) + len(line) > _PAYLOAD_BYTES:
            yield payload
            payload = ""
        payload += line
    if payload:
        yield payload
