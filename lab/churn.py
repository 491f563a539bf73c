"""Hands one MAC, address and OpenFlow port number from instance to instance, and checks every answer."""

import contextlib
import http.client
import json
import re
import signal
import threading
import time
from dataclasses import dataclass, field
from functools import partial

from doorstep.common.contracts import lease, paths
from doorstep.common.contracts.table import Update
from doorstep.common.errors import HostError
from lab.clouds.base import Port
from lab.system import kill, wait_until
from lab.traffic import META_DATA

_OFPORT = 4000
# `./run cloud --only handover` has never seen Nova and Neutron pass an address on faster than this.
HANDOVER_SECONDS = 0.42


@dataclass
class ChurnResult:
    cycles: int = 0
    answers: int = 0
    # This many requests got as far as HAProxy while the agent was away.
    reached: int = 0
    wrong: list = field(default_factory=list)

    def judge(self, response, expected):
        """Return True for the right document."""
        body = response.read()
        if response.status != 200:
            return False
        self.answers += 1
        if not (is_right := json.loads(body)["uuid"] == expected):
            self.wrong.append((expected, body))
        return is_right

    def check(self, client, expected):
        with contextlib.suppress(OSError, http.client.HTTPException):
            client.request("GET", META_DATA)
            return self.judge(client.getresponse(), expected)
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


@contextlib.contextmanager
def agent_that_only_renews(site):
    """The agent stops, and the lab keeps the lease in its place. Whatever breaks then stays broken."""
    stopping = threading.Event()

    def renew():
        while not stopping.wait(lease.BEAT_SECONDS / 4):
            with contextlib.suppress(HostError):
                site.haproxy.ask(f"@1 set table {lease.TABLE} key {lease.beat()} data.gpc0 1")
            with contextlib.suppress(OSError), site.state.connect(paths.RESPONDER_SOCKET, 1) as connection:
                connection.sendall(Update(lease=lease.now() + lease.LEASE_SECONDS).encode())

    with stopped_agent(site):
        (thread := threading.Thread(target=renew)).start()
        try:
            wait_until(site.haproxy.has_lease, "the lease")
            yield
        finally:
            stopping.set()
            thread.join()


def killed_agent(site):
    return stopped_agent(site, signal.SIGKILL)


@contextlib.contextmanager
def restarting_agent(site):
    """It is killed, and starts again by itself at some moment of what follows."""
    site.doorstep.stop(signal.SIGKILL)
    site.doorstep.start(wait=False)
    yield
    site.doorstep.wait_in_sync()


ABSENCES = {"frozen": frozen_agent, "stopped": stopped_agent, "killed": killed_agent, "restarting": restarting_agent}


def wait_out_handover(left_at):
    """A guest of the lab is as quick to ask in another's place as a cloud's can be, and no quicker."""
    time.sleep(max(0, left_at + HANDOVER_SECONDS - time.monotonic()))


def plug_at_same_number(cloud, port, guest):
    """Return when the switch has acted on the plug, as it has long before a VM's first packet."""
    port.guest = guest
    reuse_number = ("--", "set", "Interface", guest.tap, f"ofport_request={_OFPORT}")
    guest.host.vsctl(*cloud.plug_words(port, guest.tap), *reuse_number)


def unplug_and_wait(port):
    """Return the time of the unplug, once the switch has let go of the cable, which may serve a new guest next."""
    guest, port.guest = port.guest, None
    guest.host.vsctl("del-port", guest.tap)
    left_at = time.monotonic()
    # The datapath's cache lags behind the switch. It shows a port that has gone by its number.
    cache = "ovs-appctl", "dpctl/dump-flows", "--names"
    wait_until(lambda: not re.search(r"in_port\(\d+\)", guest.host.run(*cache).stdout), "the switch's cache", 60)
    return left_at


def reuse_cycles(site, cycles, chance):
    """Each cycle's events come in a random order, and the last guest's connection is held open.

    In half of the cycles the agent is away, and so learns of all of them late. One namespace plays every guest,
    so that stale ARP entries and sockets carry over too. It asks before its port exists where the order says so.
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
        [delay] = chance.choices([contextlib.nullcontext, *ABSENCES.values()], [5, 2, 1, 1, 1])
        with delay(site):
            left_at = unplug_and_wait(old)
            for event in chance.sample(events, len(events)):
                event()
                if port.guest:
                    wait_out_handover(left_at)
                    if early := result.connect_and_check(port):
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
