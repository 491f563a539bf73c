"""What one issuer process can do."""

import json
import statistics
import time
from types import SimpleNamespace

from benchmarks.tools import UNLIMITED, Table, flood, ms
from doorstep.common.contracts.issuance import GUEST_PATH, ISSUER_PATH
from doorstep.issuer.verdicts import MOST_VERDICTS
from lab.clouds.base import new_id
from lab.deployment import Deployment
from lab.instant import InstantUpstream
from lab.issuer import Issuer, ask, claim_headers
from lab.site import Lab
from lab.system import wait_until
from lab.upstream import Upstream
from lab.usage import cpu_seconds, rss_mib


def _rate(guest):
    count, seconds = flood(guest, 8, 2, f"{GUEST_PATH}?audience=vault", {"Metadata": "true"})
    return count / seconds


def _timed(request):
    started = time.monotonic()
    if (answer := request()).status != 200:
        raise RuntimeError(f"no token: {answer.text}")
    return time.monotonic() - started


def _fill_verdicts(issuer, certificate, port):
    client = issuer.connect(certificate)
    for _ in range(MOST_VERDICTS):
        headers = claim_headers(new_id(), port.instance_id, port.project_id, port.network.id)
        client.request("GET", f"{ISSUER_PATH}?audience=vault", headers=headers)
        client.getresponse().read()
    client.close()


def _lookup_cpu(lab, port, count=200):
    """Return the issuer's CPU time for a token whose verdict is not kept. A stand-in answers for Neutron and Nova."""
    found = {"binding:host_id": "hv1", "device_owner": "compute:nova", "device_id": port.instance_id}
    found |= {"project_id": port.project_id, "network_id": port.network.id}
    server = {"id": port.instance_id, "tenant_id": port.project_id, "OS-EXT-SRV-ATTR:host": "hv1"}
    body = json.dumps({"port": found, "servers": [server]}).encode()
    cloud = Upstream(lab)
    cloud.script = lambda _: (200, {}, body)
    account = SimpleNamespace(
        options={"auth_type": "none", "endpoint_override": f"http://{cloud.address}:{cloud.port}"}
    )
    issuer = Issuer(lab, account)
    certificate, before = issuer.certificate("hv1"), cpu_seconds([issuer.daemon.pid])
    for _ in range(count):
        _timed(lambda: issuer.ask_as_host(certificate, new_id(), port.instance_id, port.project_id, port.network.id))
    return (cpu_seconds([issuer.daemon.pid]) - before) / count


def run(_plot):
    table = Table(("Measure", "Result"))
    with Lab() as lab:
        site, issuer = Deployment(lab, "ovn", InstantUpstream(lab), **UNLIMITED), Issuer(lab)
        issuer.enrol(site.doorstep, tokens_per_minute=0)
        issuer.place(port := site.boot())
        wait_until(lambda: ask(port.guest).status == 200, "a first token")
        table.add("Tokens a second", f"{statistics.median(_rate(port.guest) for _ in range(5)):,.0f}")
        waits = sorted(_timed(lambda: ask(port.guest)) for _ in range(1000))
        table.add("A guest's wait for a token: median, p99", f"{ms(waits[500])}, {ms(waits[990])}")

        certificate, pids = issuer.certificate(site.host.name), [issuer.daemon.pid]
        claim, before = (port.id, port.instance_id, port.project_id, port.network.id), cpu_seconds(pids)
        for _ in range(200):
            _timed(lambda: issuer.ask_as_host(certificate, *claim))
        table.add("The issuer's CPU for a token on a new TLS connection", ms((cpu_seconds(pids) - before) / 200))
        table.add("The same with a look-up in Neutron and Nova", ms(_lookup_cpu(lab, port)))
        table.add("The issuer's memory (RSS)", f"{rss_mib(pids):.0f} MiB")
        _fill_verdicts(issuer, certificate, port)
        table.add(f"The same with {MOST_VERDICTS:,} verdicts, the most that it keeps", f"{rss_mib(pids):.0f} MiB")
    return table
