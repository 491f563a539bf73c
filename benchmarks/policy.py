"""What the guards of a metadata policy cost a request."""

import operator
import re
import statistics
from pathlib import Path

from benchmarks.tools import UNLIMITED, Table
from lab.deployment import Deployment
from lab.guards import EVERY_GUARD, token_of
from lab.guest import METADATA
from lab.instant import InstantUpstream
from lab.site import Lab
from lab.traffic import META_DATA

_ROUNDS = 7
_SECRET = "/openstack/latest/vendor_data.json"
_CASES = {
    "`meta_data.json`, connections kept": (META_DATA, {}),
    "A secret, connections kept": (_SECRET, {}),
    "A secret, a connection each": (_SECRET, {"Connection": "close"}),
}
_FIGURES = {"requests a second": "{:,.0f}", "HAProxy's CPU for each": "{:.1f} µs"}


def _cpu_seconds(pid):
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def _measure(guest, path, headers, worker):
    """Return the requests a second, and HAProxy's microseconds of CPU for each."""
    before = _cpu_seconds(worker)
    options = (word for name, value in headers.items() for word in ("-H", f"{name}: {value}"))
    output = guest.run(
        "wrk", "-t1", "-c16", "-d1s", "-H", "User-Agent: wrk", *options, f"http://{METADATA[4]}{path}"
    ).stdout
    if "Non-2xx" in output:
        raise RuntimeError(f"requests were refused:\n{output}")
    total, took = re.search(r"(\d+) requests in ([\d.]+)s", output).groups()
    return int(total) / float(took), 1e6 * (_cpu_seconds(worker) - before) / int(total)


def run(_plot):
    table = Table(("", "No guard", "Every guard", "Ratio"))
    with Lab() as lab:
        site = Deployment(lab, "ovn", InstantUpstream(lab), **UNLIMITED)
        network = site.cloud.network()
        bare, guarded = site.boot(network).guest, site.cloud.boot(network, policy=EVERY_GUARD | {"tokens": "required"})
        site.doorstep.wait_ready(guarded.id)
        sides = (bare, {}), (guarded.guest, token_of(guarded.guest))
        worker = site.haproxy.processes().current
        for name, (path, more) in _CASES.items():
            rounds = [[_measure(guest, path, token | more, worker) for guest, token in sides] for _ in range(_ROUNDS)]
            for index, (what, shown) in enumerate(_FIGURES.items()):
                off, on = ([each[side][index] for each in rounds] for side in (0, 1))
                ratio = statistics.median(map(operator.truediv, on, off))
                medians = (shown.format(statistics.median(each)) for each in (off, on))
                table.add(f"{name}: {what}", *medians, f"{ratio:.0%}")
    return table
