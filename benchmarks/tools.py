"""What the suites share. Both sides of a comparison go through the same code here."""

import contextlib
import operator
import re
import selectors
import socket
import statistics
import sys
import time
from dataclasses import dataclass, field

from doorstep.common.contracts.records import FACTS_KEY
from doorstep.hypervisor.ovsdb.database import Database, as_map
from lab.guest import METADATA, Guest
from lab.system import inside, ip, wait_until
from lab.traffic import META_DATA
from lab.usage import cpu_seconds

REQUEST = f"GET {META_DATA} HTTP/1.1\r\nHost: {METADATA[4]}\r\nConnection: close\r\n\r\n".encode()
CLOSING = {"Connection": "close"}
UNLIMITED = {"requests_per_second": 0, "connections_per_port": 0}


@dataclass
class Table:
    header: tuple
    rows: list = field(default_factory=list)

    def add(self, *cells):
        self.rows.append(cells)
        say("  " + " | ".join(map(str, cells)))

    def markdown(self):
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def say(message):
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)


def ms(seconds):
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.1f} ms"


def seconds_until(condition, what, interval=0.005):
    started = time.monotonic()
    wait_until(condition, what, 120, interval)
    return time.monotonic() - started


def settle(daemons_cpu, most=30):
    """Wait until the processes that `daemons_cpu` sums have been nearly idle for a moment."""
    deadline = time.monotonic() + most
    while time.monotonic() < deadline:
        before = daemons_cpu()
        time.sleep(0.25)
        if daemons_cpu() - before <= 0.06:
            return


def machine_cpu():
    with open("/proc/stat") as file:
        user, nice, system = map(int, file.readline().split()[1:4])
    return (user + nice + system) / 100


class Client:
    """A standing OVSDB connection, so that a timing holds no start-up of ovs-vsctl."""

    def __init__(self, lab, name, remote, columns, conditions=None):
        self.database = Database(name, [remote], columns, conditions)
        self.database.block_until(lambda: self.database.connected, 60)
        lab.on_close(self.database.close)

    def transact(self, operations):
        self.database.transact(operations, 300)


class Plugger(Client):
    def __init__(self, host):
        super().__init__(host.lab, "Open_vSwitch", host.ovsdb, {"Open_vSwitch": ["ovs_version"]})

    def plug(self, interfaces, facts=None):
        """`interfaces` are Interface rows. They all go on br-int in one transaction, with `facts` on the ovs driver."""
        operations = []
        for number, row in enumerate(interfaces):
            port = {"name": row["name"], "interfaces": ["named-uuid", f"i{number}"]}
            if facts:
                port |= {"tag": 1, "external_ids": as_map({FACTS_KEY: facts[number]})}
            adding = [["ports", "insert", ["named-uuid", f"p{number}"]]]
            operations += [
                {"op": "insert", "table": "Interface", "uuid-name": f"i{number}", "row": row},
                {"op": "insert", "table": "Port", "uuid-name": f"p{number}", "row": port},
                {"op": "mutate", "table": "Bridge", "where": [["name", "==", "br-int"]], "mutations": adding},
            ]
        self.transact(operations)


def interface_of(port):
    """A port with no guest gets a patch port that leads nowhere, which the userspace switch need not poll."""
    ids = as_map({"iface-id": port.id, "attached-mac": port.mac, "vm-uuid": port.instance_id})
    if port.guest:
        return {"name": port.guest.tap, "external_ids": ids}
    return {"name": f"idle{port.id[:8]}", "external_ids": ids, "type": "patch", "options": as_map({"peer": port.id})}


def prepare(cloud, port):
    """Give a port a guest that is up but not plugged. It knows its next hop, so no ARP retry is timed."""
    port.guest = cloud.guest_for(port)
    network = port.network
    ip(f"neighbour replace {network.next_hop} lladdr {network.metadata_mac} dev eth0", namespace=port.guest.namespace)
    return port


def ready_made_server(host, network, guests):
    """Return the Interface row of a server that answers these ports' guests on the network's metadata port."""
    lab, server = host.lab, Guest(host, network.metadata_mac, [network.addresses(2)[0]])
    neighbours = (f"neighbour replace {port.addresses[0]} lladdr {port.mac} dev eth0" for port in guests)
    ip(f"address add {METADATA[4]}/32 dev eth0", *neighbours, namespace=server.namespace)
    config = lab.directory / f"{server.namespace}.cfg"
    config.write_text("global\n nbthread 1\n maxconn 200\nfrontend a\n mode http\n bind :80\n http-request return\n")
    daemon = lab.daemon(server.namespace, "haproxy", "-f", config, namespace=server.namespace)
    daemon.wait_until(lambda: server.run("ss", "-Hltn").stdout, "a server")
    return {"name": server.tap, "external_ids": as_map({"iface-id": network.metadata_port_id})}


def first_answers(guests, start, interval, most_seconds=180):
    """Call `start`, and return the seconds until every guest has had a 200.

    Each guest opens a new connection every `interval`, since TCP itself would retry only after a second.
    """
    waiting, attempts = set(guests), selectors.DefaultSelector()

    def drop(connection):
        attempts.unregister(connection)
        connection.close()

    started = due = time.monotonic()
    start()
    while waiting:
        now = time.monotonic()
        if now - started > most_seconds:
            raise TimeoutError(f"{len(waiting)} guests had no answer")
        if now >= due:
            due = now + interval
            for key in list(attempts.get_map().values()):
                if key.events == selectors.EVENT_WRITE and now - key.data[1] > max(0.1, 4 * interval):
                    drop(key.fileobj)
            for guest in waiting:
                with inside(guest.namespace):
                    connection = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                connection.connect_ex((METADATA[4], 80))
                attempts.register(connection, selectors.EVENT_WRITE, (guest, now))
        for key, events in attempts.select(max(0, due - time.monotonic())):
            with contextlib.suppress(OSError):
                if events & selectors.EVENT_WRITE:
                    key.fileobj.send(REQUEST)
                    attempts.modify(key.fileobj, selectors.EVENT_READ, key.data)
                    continue
                if key.fileobj.recv(4096)[9:12] == b"200":
                    waiting.discard(key.data[0])
            drop(key.fileobj)
    elapsed = time.monotonic() - started
    for key in list(attempts.get_map().values()):
        drop(key.fileobj)
    attempts.close()
    return elapsed


def flood(guest, connections, seconds, path=META_DATA, headers=None, port=80, may_fail=False):
    """Return how many requests had a 2xx answer, and in how many seconds. It sends User-Agent, as real clients do."""
    headers = {"User-Agent": "wrk", **(headers or {})}
    options = (word for name, value in headers.items() if value for word in ("-H", f"{name}: {value}"))
    url = f"http://{METADATA[4]}{'' if port == 80 else f':{port}'}{path}"
    output = guest.run("wrk", "-t1", f"-c{connections}", f"-d{seconds}s", *options, url).stdout
    total, took = re.search(r"(\d+) requests in ([\d.]+)s", output).groups()
    failed = re.search(r"Non-2xx or 3xx responses: (\d+)", output)
    if failed and not may_fail:
        raise RuntimeError(f"requests were refused:\n{output}")
    return int(total) - int(failed[1] if failed else 0), float(took)


def requests_a_second(guest, connections, seconds=3, keep_alive=True):
    return operator.truediv(*flood(guest, connections, seconds, headers={} if keep_alive else CLOSING, may_fail=True))


def rate_and_cost(haproxy, guest, **request):
    """Return the requests a second on 16 connections, and this process's microseconds of CPU for each."""
    before = cpu_seconds([haproxy])
    count, seconds = flood(guest, 16, 1, **request)
    return count / seconds, 1e6 * (cpu_seconds([haproxy]) - before) / count


def compare_rates(table, name, first, second, rounds=21):
    """The two calls of `rate_and_cost` take turns. The ratio is the median of the pairs."""
    pairs = [(first(), second()) for _ in range(rounds)]
    for index, (what, shown) in enumerate((("requests a second", "{:,.0f}"), ("HAProxy's CPU for each", "{:.1f} µs"))):
        before, after = ([pair[side][index] for pair in pairs] for side in (0, 1))
        ratio = statistics.median(map(operator.truediv, after, before))
        table.add(
            f"{name}: {what}", *(shown.format(statistics.median(each)) for each in (before, after)), f"{ratio:.0%}"
        )


def bare_haproxy(site, port, backend, *lines):
    """Start an HAProxy with no rules in Doorstep's gateway, so that guests reach it by the same flows."""
    config = site.lab.directory / "bare.cfg"
    timeouts = "timeout client 1m", "timeout server 1m", "timeout connect 3s"
    ends = f"bind :{port} namespace {site.report()['namespace']}", f"server only {backend}"
    config.write_text(
        "\n ".join(["global", "nbthread 1", "maxconn 1000\nlisten bare", *timeouts, *lines, *ends]) + "\n"
    )
    return site.host.daemon("bare", "haproxy", "-f", config)


def best_rate(guest, concurrencies, **options):
    """The median of five runs at the concurrency that did best."""
    best = max(concurrencies, key=lambda count: requests_a_second(guest, count, 1, **options))
    return statistics.median(requests_a_second(guest, best, 2, **options) for _ in range(5)), best
