"""Keep each metadata port with Doorstep until the stock agent can answer on it.

That agent claims a network's port first, and only then starts the network's proxy, which can take seconds.
"""

import contextlib
import http.client
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from doorstep.cli.cutover import leftovers
from doorstep.common.model.addresses import METADATA_V4
from doorstep.hypervisor import netns
from doorstep.hypervisor.ovsdb import bridge
from doorstep.hypervisor.ovsdb.local import LocalDatabase

_PROBE_SECONDS, _PAUSE_SECONDS = 5.0, 0.1


class Holdback:
    """`ports` has the name of each network's metadata port. Call `step` often, and `release` at the end."""

    def __init__(self, local: LocalDatabase, ports: Mapping[str, str]) -> None:
        self._local = local
        # A port that the stock agent has already is not taken from it.
        claimed = {each.iface_id for each in local.connect().interfaces.values()}
        self._waiting = {leftovers.of_network(key): name for key, name in ports.items() if name not in claimed}
        self._probes: dict[leftovers.Leftover, Future[bool]] = {}
        self._threads = ThreadPoolExecutor(8)

    @property
    def is_holding(self) -> bool:
        return not self._probes.keys().isdisjoint(self._waiting)

    def step(self) -> None:
        self._local.database.run()
        interfaces = self._local.connect().interfaces
        for stock, port in list(self._waiting.items()):
            # A namespace that is mounted only in the stock agent's container cannot be probed.
            if stock.interface not in interfaces or not (netns.DIRECTORY / str(stock.namespace)).exists():
                continue
            probe = self._probes.get(stock)
            if probe and probe.done() and probe.result():
                self._claim(stock.interface, self._waiting.pop(stock), is_stocks=True)
                continue
            if probe is None or probe.done():
                self._probes[stock] = self._threads.submit(_answers, str(stock.namespace))
            if interfaces[stock.interface].iface_id == port:
                self._claim(stock.interface, port, is_stocks=False)

    def release(self) -> None:
        """Give the stock agent every port that it has asked for, answering or not."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for stock in self._probes.keys() & self._waiting.keys():
            self._claim(stock.interface, self._waiting.pop(stock), is_stocks=True)

    def _claim(self, interface: str, port: str, is_stocks: bool) -> None:
        """Doorstep's interface lets go in the same step, and its agent claims the port again if that is free."""
        ours = [name for name, each in self._local.connect().own_interfaces.items() if each.iface_id == port]
        self._local.database.transact(bridge.claims({**dict.fromkeys(ours), interface: port if is_stocks else None}))


def _answers(namespace: str) -> bool:
    """The stock agent knows no port for this request, so even its 404 shows that it is there."""
    client = http.client.HTTPConnection(METADATA_V4, timeout=_PROBE_SECONDS)
    with contextlib.closing(client), contextlib.suppress(OSError, http.client.HTTPException):
        with netns.inside(namespace):
            client.connect()
        client.request("GET", "/")
        if client.getresponse().status < 500:
            return True
    time.sleep(_PAUSE_SECONDS)
    return False
