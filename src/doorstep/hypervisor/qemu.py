"""Find the QEMU process of each of this host's VMs."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

# Only root can put a process in libvirt's slice.
_OF_LIBVIRT = re.compile(r"^\d+:[^:]*:(/\.\.)*/machine[./]", re.MULTILINE)
_OF_ROOT = re.compile(r"^Uid:\s+0\s", re.MULTILINE)


class Process(NamedTuple):
    # This is the host's uptime, in seconds.
    started_at: int
    # It took over a guest that was already running, by a live migration or a resume.
    is_restored: bool


def processes() -> dict[str, Process]:
    """Return them by instance ID. Any local user can give a process QEMU's name, so only root's and libvirt's count."""
    found, network = {}, os.stat("/proc/self/net/dev").st_ino
    for folder in (Path("/proc", name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(OSError, ValueError, IndexError):
            head, _, fields = (folder / "stat").read_bytes().rpartition(b")")
            if b"(qemu" not in head or (folder / "net/dev").stat().st_ino != network:
                continue
            status, cgroup = ((folder / name).read_text("latin-1") for name in ("status", "cgroup"))
            if _OF_ROOT.search(status) or _OF_LIBVIRT.search(cgroup):
                words = (folder / "cmdline").read_text("latin-1").split("\0")
                started_at = int(fields.split()[19]) // os.sysconf("SC_CLK_TCK") + 1
                found[words[words.index("-uuid") + 1].lower()] = Process(started_at, "-incoming" in words)
    return found
