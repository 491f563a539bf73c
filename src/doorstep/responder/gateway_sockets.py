"""Make the sockets that face guests. One thread lives in the gateway's namespace, which only root can enter."""

import socket
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from doorstep.common.contracts.devices import GATEWAY_DEVICE
from doorstep.hypervisor import netns
from doorstep.responder import icmp
from doorstep.responder.answers import LOG

# Waking the thread costs far more than making a socket.
_STREAMS_AT_ONCE = 16


class GatewaySockets:
    def __init__(self, namespace: str) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._thread.submit(netns.move_thread, namespace).result()
        self._streams: dict[int, list[socket.socket]] = defaultdict(list)

    def datagram(self, family: int) -> socket.socket:
        return self._thread.submit(socket.socket, family, socket.SOCK_DGRAM).result()

    def stream(self, family: int) -> socket.socket:
        if not (spare := self._streams[family]):
            spare += self._thread.submit(lambda: [socket.socket(family) for _ in range(_STREAMS_AT_ONCE)]).result()
        made = spare.pop()
        # A slot's IPv6 address is link-local, and so means nothing without its link.
        made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, GATEWAY_DEVICE.encode())
        return made

    def icmp(self, has_ipv6: bool) -> list[socket.socket]:
        try:
            return list(self._thread.map(icmp.open_socket, (socket.AF_INET, socket.AF_INET6)[: 1 + has_ipv6]))
        except PermissionError:
            LOG.error("guests' ICMP errors are lost, since the responder lacks CAP_NET_RAW")
            return []
