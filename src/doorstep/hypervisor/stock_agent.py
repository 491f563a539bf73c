"""Find Neutron's OVN metadata agents among this host's processes.

They claim the same metadata ports as Doorstep does. ML2/OVS's neutron-metadata-agent is no rival:
Doorstep's flows take a guest's requests first, and that agent may still serve other hosts' guests.
"""

import configparser
import contextlib
import os
import pwd
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from doorstep.common.config import files
from doorstep.common.errors import InputError
from doorstep.common.model import text

_MOST_BYTES = 2**20
METADATA_AGENT, OVN_AGENT = "neutron-ovn-metadata-agent", "neutron-ovn-agent"

# It may retitle itself: "neutron-ovn-agent (COMMAND)" or "...: master process [COMMAND]".
_COMMAND = re.compile(rf"(?:\S*python[\d.]* (?:-\S+ )*)?(?:\S*/)?({METADATA_AGENT}|{OVN_AGENT})(?:[ :]|$)")
_CONFIG_ARGUMENT = re.compile(r"--config-(file|dir)[ =]([^ )\]]+)")


@dataclass(frozen=True, slots=True)
class StockAgent:
    program: str
    pid: int

    def __str__(self) -> str:
        return f"{self.program} (process {self.pid})"

    def is_running(self) -> bool:
        with contextlib.suppress(OSError):
            return self.program.encode() in Path(f"/proc/{self.pid}/cmdline").read_bytes()
        return False


def find() -> StockAgent | None:
    """Return one that serves metadata in this network namespace. A container sees only its own processes."""
    here = os.readlink("/proc/thread-self/ns/net")
    for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit()):
        process = Path("/proc", str(pid))
        with contextlib.suppress(OSError):
            command = (process / "cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
            found = _COMMAND.match(command)
            if not found or os.readlink(process / "ns/net") != here or not _was_started_by_root(process):
                continue
            if found[1] == METADATA_AGENT or _has_proxy_socket(process) or _loads_extension(process, command):
                return StockAgent(found[1], pid)
    return None


def _was_started_by_root(process: Path) -> bool:
    """Any user can name a process as the stock agent. Only root starts one as root, as `neutron` or in a container."""
    uid = int((process / "status").read_text(errors="replace").partition("\nUid:")[2].split()[0])
    with contextlib.suppress(KeyError):
        if pwd.getpwuid(uid).pw_name in ("root", "neutron"):
            return True
    is_rootless = os.readlink(process / "ns/user") != os.readlink("/proc/self/ns/user")
    return not is_rootless and not os.path.samefile(process / "root", "/")


def _has_proxy_socket(process: Path) -> bool:
    """This shows an extension that has been taken out of the file, but not yet out of the process."""
    rows = map(str.split, (process / "net/unix").read_text(errors="replace").splitlines())
    sockets = {f"socket:[{row[6]}]" for row in rows if len(row) > 7 and row[-1].endswith("/metadata_proxy")}
    return any(os.path.basename(os.path.realpath(each)) in sockets for each in (process / "fd").iterdir())


def _loads_extension(process: Path, command: str) -> bool:
    options = configparser.RawConfigParser(strict=False)
    for path in _config_files(process, command):
        with contextlib.suppress(configparser.Error, InputError):
            options.read_string(text.decode(files.read(path, _MOST_BYTES)))
    lists = [options[name].get("extensions", "") for name in options.sections() if name.lower() == "agent"]
    return any("metadata" in re.findall(r"[\w-]+", each) for each in lists)


def _config_files(process: Path, command: str) -> Iterator[Path]:
    for kind, written in _CONFIG_ARGUMENT.findall(command):
        path = process / ("root" if written.startswith("/") else "cwd") / written.lstrip("/")
        yield from sorted(path.glob("*.conf")) if kind == "dir" else [path]
