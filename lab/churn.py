"""Hands one MAC, address and OpenFlow port number from instance to instance, and checks every answer."""

import contextlib
import http.client
import json
from dataclasses import dataclass, field

from lab.clouds.base import Port
from lab.system import wait_until
from lab.traffic import META_DATA

_OFPORT = 4000


@dataclass
class ChurnResult:
    cycles: int = 0
    answers: int = 0
    wrong: list = field(default_factory=list)


def reuse_cycles(site, cycles, chance):
    """Each cycle's events come in a random order, and the last guest's connection is held open.

    One namespace plays every guest, so that stale ARP entries and sockets carry over too. It asks
    from the moment it is plugged, before its port exists where the order says so. One event is not
    delayed: the agent sees the old interface go first. Until then the two guests' packets are the
    same to the switch, which docs/security.md states as a limit.
    """
    cloud, result = site.cloud, ChurnResult()
    port = site.boot()
    guest, held = port.guest, None

    def check(client, expected):
        with contextlib.suppress(OSError, http.client.HTTPException):
            client.request("GET", META_DATA)
            response = client.getresponse()
            body = response.read()
            if response.status == 200:
                result.answers += 1
                if json.loads(body)["uuid"] == expected:
                    return True
                result.wrong.append((expected, body))
        return False

    def connect_and_check(expected):
        try:
            client = guest.http(timeout=0.05)
        except OSError:
            return None
        client.sock.settimeout(1)
        return client if check(client, expected) else client.close()

    for _ in range(cycles):
        old, port = port, Port(port.network, port.cidrs, port.mac)
        cloud.unplug(old)
        wait_until(lambda old=old: not site.is_ready(old), "the agent to see the interface go", interval=0.002)

        def plug(port=port):
            port.guest = guest
            reuse_number = ("--", "set", "Interface", guest.tap, f"ofport_request={_OFPORT}")
            guest.host.vsctl("--no-wait", *cloud.plug_words(port, guest.tap), *reuse_number)

        for event in chance.sample([lambda old=old: cloud.delete(old), lambda port=port: cloud.save(port), plug], 3):
            event()
            if port.guest and (early := connect_and_check(port.instance_id)):
                early.close()
        fresh = wait_until(lambda port=port: connect_and_check(port.instance_id), "the new guest's answer", 30, 0.005)
        if held:
            check(held, port.instance_id)
            held.close()
        held = fresh
        result.cycles += 1
    held.close()
    cloud.destroy(port)
    return result
