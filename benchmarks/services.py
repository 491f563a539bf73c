"""What the resolver, shared ports and inbound channels cost."""

import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.tools import UNLIMITED, Table, compare_rates, ms, rate_and_cost
from lab.deployment import Deployment
from lab.guest import METADATA
from lab.inbound import Listener
from lab.instant import InstantUpstream
from lab.services.servers import Server
from lab.site import Lab
from lab.traffic import Poller
from lab.usage import cpu_seconds

_EVERYWHERE = {"networks": ["*"]}
_CALLER, _GUESTS, _SCRAPES_A_SECOND, _SCRAPE_BYTES = "prometheus.example.org", 100, 1000 / 15, 15_000


def _dnsperf(guest, port, name, *options):
    """Return the answers a second, and the median wait."""
    words = "dnsperf", "-v", "-s", METADATA[4], "-p", port, "-l", 2, "-d", guest.host.lab.directory / name, *options
    output = guest.run(*words).stdout
    waits = [float(each) for each in re.findall(r"^> NOERROR .* ([\d.]+)$", output, re.MULTILINE)]
    return len(waits) / float(re.search(r"Run time \(s\): +([\d.]+)", output)[1]), statistics.median(waits)


def run_resolver(_plot):
    def command(_folder, port):
        return "dnsmasq", "-k", "-C/dev/null", "-R", "-x", "", f"-p{port}", "--address=/far.example/192.0.2.1"

    cases = {
        "dnsmasq through a `udp` channel": (5300, "far.example"),
        "The resolver passes it to dnsmasq": (53, "far.example"),
        "The resolver answers a channel's name": (53, "near.example"),
    }
    table = Table(("", "Answers a second", "Median wait"))
    with Lab() as lab:
        site = Deployment(lab, "ovn", InstantUpstream(lab))
        guest, keys = site.boot().guest, {"backends": [Server(lab, "dnsmasq", command).wait()], **_EVERYWHERE}
        site.set_channels(
            plain={"protocol": "udp", "port": 5300, **keys},
            resolver={"protocol": "dns", "port": 53, **keys},
            named={"protocol": "tcp", "port": 443, "names": ["near.example"], **keys},
        )
        for case, (port, name) in cases.items():
            (lab.directory / name).write_text(f"{name} A\n")
            rate = statistics.median(_dnsperf(guest, port, name, "-q", 32)[0] for _ in range(3))
            table.add(case, f"{rate:,.0f}", ms(_dnsperf(guest, port, name, "-Q", 200)[1]))
    return table


def run_names(_plot):
    table = Table(("", "One channel", "1,000 channels of 5 names", "Ratio"))
    with Lab() as lab:
        sides, web = [], InstantUpstream(lab)
        for count in (1, 1000):
            site = Deployment(lab, "ovs", InstantUpstream(lab), **UNLIMITED)
            guest, keys = site.boot().guest, {"protocol": "http", "port": 8080, "backends": [web], **_EVERYWHERE}
            names = {number: [f"{letter}{number}.example" for letter in "abcde"] for number in range(count)}
            site.set_channels(300, **{f"c{number}": keys | {"names": own} for number, own in names.items()})
            request = {"path": "/", "port": 8080, "headers": {"Host": names[count - 1][-1]}}
            sides.append(partial(rate_and_cost, site.haproxy.processes().current, guest, **request))
        compare_rates(table, "The last name", *sides, rounds=11)
    return table


def _exporter(lab, port):
    (body := lab.directory / "metrics").write_bytes(b"x" * _SCRAPE_BYTES)
    lines = "global", "nbthread 1", "maxconn 20", "tune.bufsize 32768\nfrontend a", "mode http", "timeout client 1m"
    answer = f"http-request return status 200 content-type text/plain file {body}\n"
    (config := lab.directory / f"{port.id}.cfg").write_text("\n ".join((*lines, "bind :9100", answer)))
    daemon = lab.daemon(config.stem, "haproxy", "-f", config, namespace=port.guest.namespace)
    daemon.wait_until(lambda: port.guest.run("ss", "-Hltn").stdout, "an exporter")


def run_inbound(_plot, rounds=15):
    table = Table(("Measure", "Result"))
    with Lab() as lab:
        site = Deployment(lab, "ovn", InstantUpstream(lab))
        listener, period = Listener(site.doorstep), _GUESTS / _SCRAPES_A_SECOND
        keys = {"name": "node", "protocol": "tcp", "port": 9100, "direction": "in", "callers": [_CALLER]}
        site.cloud.publish_channels({"node": keys})
        network = site.cloud.network(project_id="red", api_channels=("node",))
        ports = [site.cloud.boot(network, project_id="red") for _ in range(_GUESTS)]
        for port in ports:
            site.wait_served(port)
            _exporter(lab, port)
        clients = [listener.client(_CALLER) for _ in ports]
        for client in clients:
            client.connect()

        def scrape(number):
            failed = 0
            for turn in range(rounds):
                time.sleep(max(0, started + (turn + number / _GUESTS) * period - time.monotonic()))
                clients[number].request("GET", f"/channels/node/ports/{ports[number].id}/metrics")
                failed += len(clients[number].getresponse().read()) != _SCRAPE_BYTES
            return failed

        # The guest that asks for metadata costs CPU too, so that is measured without it.
        for asker in (None, ports[0]):
            pids, started = site.pids(), time.monotonic()
            before = cpu_seconds(pids)
            with ThreadPoolExecutor(_GUESTS) as pool:
                failures = pool.map(scrape, range(_GUESTS))
                if asker:
                    with Poller(asker.guest, asker.instance_id) as poller:
                        failed = sum(failures)
                    table.add("Metadata meanwhile, p99", ms(statistics.quantiles(poller.latencies, n=100)[-1]))
                    table.add("Scrapes and metadata requests that failed", failed + len(poller.failures))
                else:
                    table.add("Scrapes that failed", f"{sum(failures)} of {rounds * _GUESTS:,}")
                    share = (cpu_seconds(pids) - before) / (time.monotonic() - started)
                    table.add("All of Doorstep's CPU, of one core", f"{share:.1%}")
    return table
