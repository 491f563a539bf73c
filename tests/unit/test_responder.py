"""The responder's way to Nova, and its UDP relay, against servers on loopback."""

import asyncio
import contextlib
import socket
from collections import Counter
from ipaddress import ip_address
from unittest import mock

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from doorstep.common.contracts import lease, paths
from doorstep.common.contracts.proxy import ADDRESS_HEADER, GAVE_UP
from doorstep.common.contracts.table import Update
from doorstep.common.model.addresses import slot_of
from doorstep.responder import icmp, nova, retries
from doorstep.responder.lease import Lease
from doorstep.responder.places import ranked
from doorstep.responder.table import LiveTable
from doorstep.responder.udp import relay
from tests.unit.support import a_listener, a_port, planned, services


@pytest.mark.parametrize(
    ("method", "statuses", "expected", "attempts"),
    [
        ("GET", [503, 502, 200], 200, 3),
        ("GET", [404], 404, 1),
        ("GET", [503] * 7, None, 6),
        ("POST", [GAVE_UP, 409], 409, 2),
        ("POST", [503, 200], None, 1),
    ],
)
def test_a_request_is_repeated_only_where_that_is_safe(tmp_path, monkeypatch, method, statuses, expected, attempts):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(retries, "_DUE", (0,) * 5)
    received = []

    async def answer(request):
        received.append((request.raw_path, dict(request.headers), await request.read()))
        return web.Response(status=statuses[len(received) - 1], reason="Some", body=b"\xff")

    async def ask():
        async with await asyncio.get_running_loop().create_unix_server(web.Server(answer), paths.NOVA_SOCKET):
            client = nova.NovaClient(a_table())
            async with client.upstream.session:
                question = nova.Question(method, "/a%2Fb//c?d", {"X-Instance-ID": "i"}, ["s"], b"body", "0:0,1:0")
                return await client.ask(question)

    document = asyncio.run(ask())
    assert (document and (document.status, document.body)) == (expected and (expected, b"\xff"))
    assert [headers[ADDRESS_HEADER] for _, headers, _ in received] == (["nova1", "nova0"] * 3)[:attempts]
    for path, headers, body in received:
        assert (path, headers["X-Instance-ID"], body) == ("/a%2Fb//c?d", "i", b"body")


def test_a_nova_that_stays_away_is_given_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(retries, "HOLD_SECONDS", 0.01)

    async def hold():
        client = nova.NovaClient(a_table())
        async with client.upstream.session:
            return await client.hold(
                mock.Mock(method="GET", raw_path="/", headers={}, read=mock.AsyncMock(return_value=b""))
            )

    assert asyncio.run(hold()).status == GAVE_UP


def test_addresses_that_are_up_come_first_and_the_least_busy_of_them():
    assert ranked("1:3,0:0,1:1,1:0", Counter({3: 2})) == [2, 3, 0, 1]
    assert ranked("", Counter()) == [0]


def a_table():
    return LiveTable(Update.between(None, planned(a_port())[0].table))


@given(st.binary(max_size=60), st.sampled_from(["240.0.0.1", "241.0.1.7", "fe80:1:1:1::9", "fe80:1:2:1::7"]), st.data())
def test_an_icmp_error_is_only_ever_about_its_senders_own_slots(noise, source, data):
    guest = planned(a_port(addresses=("10.0.0.5", "fd00::5")))[0].ports["port0"].entry
    start, quotes = (24, ["10.0.0.5", "10.0.0.6"]) if "." in source else (32, ["fd00::5", "fe80::1", "fd00::6"])
    quoted = ip_address(data.draw(st.sampled_from(quotes)))
    end = start + len(quoted.packed)
    message = icmp.translated(noise.ljust(start)[:start] + quoted.packed + noise, source, guest)
    assert (message is None) == str(quoted).endswith("6") and icmp.translated(noise[:27], source, guest) is None
    if message:
        assert slot_of(str(ip_address(message[start:end]))) in dict(guest.slots) and message[end:] == noise


class Relayed:
    """A relay on loopback, where 127.0.0.2 has a guest's slot and any other address has none."""

    def __init__(self, stack, monkeypatch):
        self._stack = stack
        self.backend, self._address = self.socket(), ("127.0.0.1", 0)
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.bind(self._address)
            self._address = probe.getsockname()
        keys = {"protocol": "udp", "port": self._address[1], "backends": ["{}:{}".format(*self.backend.getsockname())]}
        plan, _ = planned(a_port(), offered=services(a_listener(**keys, networks=["net0"])))
        monkeypatch.setattr(relay, "slot_of", {"127.0.0.2": plan.ports["port0"].slots[1].number}.get)
        self.planned = replace(plan.table, settings=replace(plan.table.settings, ipv6=False, udp_flows=2))
        self.table, self.lease = LiveTable(Update.between(None, self.planned)), Lease()
        self.relay = relay.Relay(self.table, self.lease, lambda family: socket.socket(family, socket.SOCK_DGRAM))
        stack.callback(self.table.apply, Update(reset=True))

    def socket(self, address="127.0.0.1"):
        made = self._stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        made.bind((address, 0))
        made.setblocking(False)
        return made

    def send(self, address="127.0.0.2"):
        guest = self.socket(address)
        guest.sendto(b"ask", self._address)
        return guest

    async def counters_when(self, condition):
        async with asyncio.timeout(20):
            while not condition(counters := next(iter(self.relay.counters().values()))):
                await asyncio.sleep(0.005)
        return counters


def test_the_relay_carries_a_granted_guests_datagrams_within_its_limit_until_the_grant_goes(monkeypatch):
    async def scenario():
        with contextlib.ExitStack() as stack:
            site = Relayed(stack, monkeypatch)
            site.send("127.0.0.3")
            guest = site.send()
            assert (await site.counters_when(lambda now: now.refused)).to_backends == 0
            site.lease.renew(lease.now() + 60)
            assert (await site.counters_when(lambda now: now.to_backends)).refused == 1
            data, peer = site.backend.recvfrom(100)
            site.backend.sendto(data + b"ed", peer)
            await site.counters_when(lambda now: now.to_guests)
            assert guest.recv(100) == b"asked"

            site.send(), site.send()
            counters = await site.counters_when(lambda now: now.to_backends == 3)
            assert (counters.flows, counters.evicted) == (2, 1)

            site.table.apply(Update.between(site.planned, replace(site.planned, grants={})))
            site.send()
            assert (await site.counters_when(lambda now: now.refused == 2)).flows == 0

    asyncio.run(scenario())
