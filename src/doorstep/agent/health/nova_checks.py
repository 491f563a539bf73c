"""Have HAProxy check Nova's addresses only while there is a reason, since every host of the cloud does so."""

import time

from doorstep.common.config.settings import Nova
from doorstep.common.contracts import proxy
from doorstep.common.contracts.proxy import CHECK_SECONDS, REST_SECONDS
from doorstep.health import backends
from doorstep.hypervisor.haproxy_master import Master


class NovaChecks:
    def __init__(self, master: Master) -> None:
        # These addresses are failing checks that are running now.
        self.failing = frozenset[str]()
        self._master = master
        self._awake_until, self._are_on = 0.0, False
        self._requests = self._guests_requests = 0

    def wake(self, seconds: float) -> None:
        self._awake_until = max(self._awake_until, time.monotonic() + seconds)

    def follow(self, nova: Nova) -> None:
        rows = self._master.statistics(proxy.NOVA)
        servers = backends.nova_servers(rows)
        running = [row for row in servers if row["check_status"]]
        self.failing = frozenset(row["addr"] for row in running if not backends.is_up(row))
        if running and not self._are_on:
            # A new worker starts with them on, and `doorstep status` turns them on for an address that is down.
            self.wake(CHECK_SECONDS)
        if (requests := backends.nova_requests(rows)[0]) != self._requests:
            from_guests = backends.nova_requests(rows + self._master.statistics(proxy.FROM_PROBES))[0]
            if from_guests != self._guests_requests:
                self.wake(2 * CHECK_SECONDS)
            self._requests, self._guests_requests = requests, from_guests
        if time.monotonic() > self._awake_until + len(servers) * REST_SECONDS - CHECK_SECONDS:
            # This lasts for one check of each address.
            self.wake(CHECK_SECONDS)
        self._are_on = bool(nova.check_interval) or time.monotonic() < self._awake_until
        wrong = [row["svname"] for row in servers if bool(row["check_status"]) != self._are_on]
        self._master.set_checks(proxy.NOVA, wrong, self._are_on)
