"""What channels carry, and how soon an edit applies."""

import json
import socket
import statistics
import time

from benchmarks import tools
from benchmarks.scale import populate
from benchmarks.tools import Plugger, Table, ms, seconds_until
from lab.backends import Echo
from lab.deployment import Deployment, channels_toml
from lab.guest import METADATA
from lab.instant import InstantUpstream
from lab.site import Lab
from lab.system import wait_until

_DATAGRAM_BYTES = 100


def _iperf(guest, port, *options):
    def finished():
        done = guest.run(
            "iperf3", "--client", METADATA[4], "--port", port, "--time", 2, "--json", *options, check=False
        )
        return json.loads(done.stdout)["end"].get("sum_received")

    return wait_until(finished, "iperf3", 60, 0.2)


def _throughput(table):
    with Lab() as lab:
        site = Deployment(lab, "ovn", InstantUpstream(lab))
        guest, port = site.boot().guest, lab.free_port()
        lab.daemon("iperf3", "iperf3", "--server", "--bind", lab.address, "--port", port)
        wait_until(lambda: lab.is_listening(port), "iperf3")
        # iperf3 would take a health check for a client, so the checks go elsewhere.
        keys = {
            "port": 5201,
            "backends": [f"{lab.address}:{port}"],
            "networks": ["*"],
            "health_check_port": Echo(lab).port,
        }
        site.set_channels(**{protocol: {"protocol": protocol, **keys} for protocol in ("tcp", "udp")})
        tools.bare_haproxy(site, 5202, f"{lab.address}:{port}")
        rounds = [[_iperf(guest, number)["bits_per_second"] / 1e6 for number in (5201, 5202)] for _ in range(5)]
        ours, by_hand = map(statistics.median, zip(*rounds, strict=True))
        table.add("TCP, one stream", f"{ours:,.0f} Mbit/s")
        table.add("The same through a bare HAProxy in the gateway", f"{by_hand:,.0f} Mbit/s")
        table.add("Doorstep's share of that", f"{ours / by_hand:.0%}")
        for offered in (25_000, 50_000):
            got = _iperf(guest, 5201, "--udp", "--length", _DATAGRAM_BYTES, "--bitrate", offered * _DATAGRAM_BYTES * 8)
            table.add(
                f"UDP datagrams a second delivered, of {offered:,} offered",
                f"{got['bits_per_second'] / 8 / _DATAGRAM_BYTES:,.0f}",
            )


def _works(connect):
    try:
        with connect() as connection:
            return _echoes(connection)
    except OSError:
        return False


def _echoes(connection):
    try:
        connection.send(b"x")
        return connection.recv(10) == b"x"
    except OSError:
        return False


def _edits(table):
    with Lab() as lab:
        site, echo = Deployment(lab, "ovn", InstantUpstream(lab)), Echo(lab)
        networks = [network.id for network in populate(site, Plugger(site.host), 50, 499)]
        port = site.boot()
        granted = {"backends": [echo], "networks": [*networks[:10], port.network.id]}
        channels = {
            f"c{n}": {"protocol": ("tcp", "http", "udp")[n % 3], "port": 2000 + n, **granted} for n in range(100)
        }
        site.set_channels(**channels)

        def save():
            tools.settle(tools.machine_cpu, 3)
            site.channels_file.write_text(channels_toml(channels))

        added, cut = [], {socket.SOCK_STREAM: [], socket.SOCK_DGRAM: []}
        for number in range(3000, 3005):
            channels["new"] = {"protocol": "tcp", "port": number, **granted}
            save()
            added.append(
                seconds_until(lambda number=number: _works(lambda: port.guest.connect(number, timeout=0.1)), "the edit")
            )
        for number in (0, 2, 3, 5, 6, 8):
            kind = socket.SOCK_DGRAM if number % 3 else socket.SOCK_STREAM
            with port.guest.connect(2000 + number, kind=kind, timeout=0.1) as held:
                wait_until(lambda held=held: _echoes(held), "the channel")
                channels[f"c{number}"] = {**channels[f"c{number}"], "networks": networks[:10]}
                save()
                started = last_echo = time.monotonic()
                while _echoes(held) and last_echo - started < 30:
                    last_echo = time.monotonic()
                    time.sleep(0.005)
                cut[kind].append(last_echo - started)
        table.add("File saved to a new channel answering, with 100 channels and 500 ports (worst of 5)", ms(max(added)))
        for kind, name in ((socket.SOCK_STREAM, "TCP connection"), (socket.SOCK_DGRAM, "UDP flow")):
            table.add(f"File saved to a revoked {name} being cut (worst of 3)", ms(max(cut[kind])))


def run(_):
    table = Table(("Measure", "Result"))
    _throughput(table)
    _edits(table)
    return table
