"""What a host whose guests ask nothing costs Nova and the channels' backends. All the hosts run at the same time."""

import time

from benchmarks.tools import Table
from lab.deployment import Deployment
from lab.pki import Authority
from lab.site import Lab
from lab.upstream import Upstream

# A plug keeps the checks awake for a minute.
SETTLE_SECONDS, MINUTES = 70, 5


def at(upstream):
    return f"{upstream.address}:{upstream.port}"


def host(lab, novas, **options):
    site = Deployment(lab, "ovs", novas[0], nova_endpoints=", ".join(map(at, novas)), **options)
    network = site.cloud.network()
    for _ in range(5):
        site.boot(network)
    return site


def nova(lab, state, tls=None):
    upstream = Upstream(lab, tls, secret="another" if state == "refusing" else None)
    upstream.fails_with = {"down": 503, "failing": 500}.get(state)
    if state == "down":
        upstream.script = lambda _: (503, {}, b"")
    return upstream


def run(_plot):
    table = Table(("From an idle host to", "Requests a minute", "Connections a minute"))
    with Lab() as lab:
        own = Authority(lab)
        https = {"sections": {"DEFAULT": {"nova_metadata_protocol": "https", "auth_ca_cert": own.file}}}
        certificate = own.server_context("nova.test", address=lab.address)
        cases = {
            "Nova, up": ([nova(lab, "up")], {}),
            "Nova, down": ([nova(lab, "down")], {}),
            "Nova, whose database fails": ([nova(lab, "failing")], {}),
            "Nova, with another secret": ([nova(lab, "refusing")], {}),
            "Nova at three addresses, one of them down": ([nova(lab, each) for each in ("up", "up", "down")], {}),
            "Nova by address over HTTPS, down": ([nova(lab, "down", certificate)], https),
            "Nova, with `nova_check_interval = 5`": ([nova(lab, "up")], {"nova_check_interval": 5}),
        }
        site, *_ = (host(lab, novas, **options) for novas, options in cases.values())
        used, unused = Upstream(lab), Upstream(lab)
        checked = {"protocol": "http", "health_check_path": "/"}
        site.set_channels(
            used={**checked, "port": 81, "backends": [at(used)], "networks": ["*"]},
            unused={**checked, "port": 82, "backends": [at(unused)], "projects": ["another"]},
        )
        watched = {name: novas for name, (novas, _) in cases.items()}
        watched |= {"The backend of a channel that a local guest may use": [used], "Of any other channel": [unused]}
        time.sleep(SETTLE_SECONDS)
        for each in (upstream for upstreams in watched.values() for upstream in upstreams):
            each.requests = each.accepted = 0
        time.sleep(60 * MINUTES)
        for name, upstreams in watched.items():
            totals = sum(each.requests for each in upstreams), sum(each.accepted for each in upstreams)
            table.add(name, *(f"{total / MINUTES:.1f}" for total in totals))
    return table
