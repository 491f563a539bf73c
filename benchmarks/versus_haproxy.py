"""What Doorstep's rules cost a request, beside an HAProxy that has none."""

from functools import partial

from benchmarks.tools import CLOSING, UNLIMITED, Table, bare_haproxy, compare_rates, rate_and_cost
from lab.deployment import Deployment
from lab.instant import InstantUpstream
from lab.site import Lab

_BARE_PORT = 8080
_CASES = {
    "A connection for each": CLOSING,
    "Connections kept": {},
    "A connection for each, from a script": CLOSING | {"User-Agent": None},
}


def run(_plot):
    table = Table(("", "Bare HAProxy", "Doorstep", "Ratio"))
    with Lab() as lab:
        site = Deployment(lab, "ovn", InstantUpstream(lab), **UNLIMITED)
        guest, worker = site.boot().guest, site.haproxy.processes().current
        bare = bare_haproxy(site, _BARE_PORT, site.nova, "mode http", "http-reuse always")
        guest.wait_served(port=_BARE_PORT)
        for name, headers in _CASES.items():
            first = partial(rate_and_cost, bare.pid, guest, headers=headers, port=_BARE_PORT)
            compare_rates(table, name, first, partial(rate_and_cost, worker, guest, headers=headers))
    return table
