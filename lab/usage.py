"""What processes use, read from /proc."""

import os
import re
import time
from pathlib import Path


def pss_mib(pids):
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(found[1]) for text in texts if (found := re.search(r"^Pss: +(\d+)", text, re.MULTILINE))) / 1024


def rss_mib(pids):
    """Unlike PSS, this counts libraries in full, as on a machine where nothing else loads them."""
    return (
        sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids) * os.sysconf("SC_PAGESIZE") / 2**20
    )


def cpu_seconds(pids):
    """With that of the children that they have waited for."""
    return sum(map(_cpu_seconds, pids))


def _cpu_seconds(pid):
    children = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[13:15]
    # The kernel's name for a process's CPU clock, which is finer than the ticks in /proc.
    own_clock = ~pid << 3 | 2
    return time.clock_gettime(own_clock) + sum(map(int, children)) / os.sysconf("SC_CLK_TCK")


def descriptors(pids):
    return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)
