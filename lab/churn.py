"""Hands one MAC, address and OpenFlow port number from instance to instance, and checks every answer."""

import contextlib
import http.client
import json
import re
import signal
from dataclasses import dataclass, field
from functools import partial

from lab.clouds.base import Port
from lab.system import kill, wait_until
from lab.traffic import META_DATA

_OFPORT = 4000


@dataclass
class ChurnResult:
    cycles: int = 0
    answers: int = 0
    wrong: list = field(default_factory=list)

    def check(self, client, expected):
        with contextlib.suppress(OSError, http.client.HTTPException):
            client.request("GET", META_DATA)
            response = client.getresponse()
            body = response.read()
            if response.status == 200:
                self.answers += 1
                if json.loads(body)["uuid"] == expected:
                    return True
                self.wrong.append((expected, body))
        return False

    def connect_and_check(self, port):
        """The open connection, if the answer was right."""
        try:
            client = port.guest.http(timeout=0.05)
        except OSError:
            return None
        client.sock.settimeout(0.25)
        return client if self.check(client, port.instance_id) else client.close()


@contextlib.contextmanager
def frozen_agent(site):
    kill(site.doorstep.agent.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        kill(site.doorstep.agent.pid, signal.SIGCONT)


@contextlib.contextmanager
def stopped_agent(site, number=signal.SIGTERM):
    site.doorstep.stop(number)
    try:
        yield
    finally:
        site.doorstep.start()


def killed_agent(site):
    return stopped_agent(site, signal.SIGKILL)


def plug_at_same_number(cloud, port, guest):
    """Return when the switch has acted on the plug, as it has long before a VM's first packet."""
    port.guest = guest
    reuse_number = ("--", "set", "Interface", guest.tap, f"ofport_request={_OFPORT}")
    guest.host.vsctl("--no-wait", *cloud.plug_words(port, guest.tap), *reuse_number)
    # A tripwire that the plug sets off is a transaction of its own, so the wait is for one after that.
    guest.host.vsctl("set", "Interface", guest.tap, "other_config:plugged=true")


def unplug_and_wait(port):
    """One cable serves the old guest and the new, so the switch must have let go of it before the new one speaks."""
    guest, port.guest = port.guest, None
    guest.host.vsctl("del-port", guest.tap)
    # The datapath's cache lags behind the switch. It shows a port that has gone by its number.
    cache = "ovs-appctl", "dpctl/dump-flows", "--names"
    wait_until(lambda: not re.search(r"in_port\(\d+\)", guest.host.run(*cache).stdout), "the switch's cache", 60)


def reuse_cycles(site, cycles, chance):
    """Each cycle's events come in a random order, and the last guest's connection is held open.

    In some cycles the agent is frozen, stopped or killed, and so learns of all of them late. One namespace
    plays every guest, so that stale ARP entries and sockets carry over too. It asks from the moment
    it is plugged, before its port exists where the order says so.
    """
    cloud, result = site.cloud, ChurnResult()
    port = site.boot()
    guest, held = port.guest, None
    for _ in range(cycles):
        old, port = port, Port(port.network, port.cidrs, port.mac)
        events = [
            partial(cloud.delete, old),
            partial(cloud.save, port),
            partial(plug_at_same_number, cloud, port, guest),
        ]
        [delay] = chance.choices([contextlib.nullcontext, frozen_agent, stopped_agent, killed_agent], [70, 26, 2, 2])
        with delay(site):
            unplug_and_wait(old)
            for event in chance.sample(events, len(events)):
                event()
                if port.guest and (early := result.connect_and_check(port)):
                    early.close()
            if held and chance.random() < 0.5:
                held.sock.settimeout(0.05)
                result.check(held, port.instance_id)
        fresh = wait_until(partial(result.connect_and_check, port), "the new guest's answer", 30, 0.005)
        if held:
            result.check(held, port.instance_id)
            held.close()
        held = fresh
        result.cycles += 1
    held.close()
    cloud.destroy(port)
    return result
