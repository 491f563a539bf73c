"""What the guards of a metadata policy cost a request."""

from functools import partial

from benchmarks.tools import CLOSING, UNLIMITED, Table, compare_rates, rate_and_cost
from lab.deployment import Deployment
from lab.guards import EVERY_GUARD, token_of
from lab.instant import InstantUpstream
from lab.site import Lab
from lab.traffic import META_DATA

_SECRET = "/openstack/latest/vendor_data.json"
_CASES = {
    "`meta_data.json`, connections kept": (META_DATA, {}),
    "A secret, connections kept": (_SECRET, {}),
    "A secret, a connection each": (_SECRET, CLOSING),
}


def run(_plot):
    table = Table(("", "No guard: the short way", "Every guard: the long way", "Ratio"))
    with Lab() as lab:
        site = Deployment(lab, "ovn", InstantUpstream(lab), **UNLIMITED)
        network = site.cloud.network()
        bare, guarded = site.boot(network).guest, site.cloud.boot(network, policy=EVERY_GUARD | {"tokens": "required"})
        site.doorstep.wait_ready(guarded.id)
        sides = (bare, {}), (guarded.guest, token_of(guarded.guest))
        worker = site.haproxy.processes().current
        for name, (path, more) in _CASES.items():
            turns = (partial(rate_and_cost, worker, guest, path=path, headers=token | more) for guest, token in sides)
            compare_rates(table, name, *turns)
    return table
