"""One VM takes all that it may of each shared resource. The tests, the benchmark and the soak share these ways."""

import contextlib
import json
import socket
import threading
from functools import partial

from lab.backends import Echo
from lab.clouds.base import Port, new_id
from lab.deployment import Deployment
from lab.guest import METADATA
from lab.instant import InstantUpstream
from lab.system import Daemon, inside, wait_until
from lab.traffic import META_DATA

ECHO_PORT, WEB_PORT = 7, 8080
USER_DATA, NETWORK_DATA = "/openstack/latest/user_data", "/openstack/latest/network_data.json"
LARGEST_TRUNK = 4094
# No flood lasts longer, whatever becomes of the process that started it.
_MOST_SECONDS = 120


class Scene:
    """A host with the default limits, a greedy VM, and a neighbour with a small trunk.

    The greedy VM has two NICs. On the `ovs` driver it also has the largest trunk, with one subport plugged.
    """

    def __init__(self, lab, driver, **options):
        parent_id = new_id()
        self.access_log = lab.directory / "access.log"
        nova = InstantUpstream(lab, parent_id)
        self.site = site = Deployment(lab, driver, nova, trunk_links=True, access_log=self.access_log, **options)
        self.neighbour, parent = site.boot(), site.boot(id=parent_id)
        self.greedy = [parent, site.boot(instance_id=parent.instance_id)]
        network = site.cloud.network("10.64.0.0/16", "fd00:9::/64")
        site.cloud.add_subport(self.neighbour, network, 1)
        subport = (
            add_largest_trunk(site.cloud, parent, network)
            if driver == "ovs"
            else site.cloud.add_subport(parent, network, 1)
        )
        if driver == "ovs":
            site.cloud.plug(subport, site.cloud.guest_for(subport), vouched=False)
            site.wait_served(subport)
            self.greedy.append(subport)
        for port in (parent, self.neighbour):
            wait_until(partial(has_its_trunk, port), "the trunk", 60)
        everyone, echo = {"networks": ["*"]}, Echo(lab)
        self.channels = {
            "stream": {"protocol": "tcp", "port": ECHO_PORT, "backends": [echo], **everyone},
            "datagrams": {"protocol": "udp", "port": ECHO_PORT, "backends": [echo], **everyone},
            "web": {"protocol": "tcp", "port": WEB_PORT, "backends": [InstantUpstream(lab)], **everyone},
        }
        site.set_channels(**self.channels)

    def errands(self):
        """Return what the neighbour does: ask Nova and the responder, and use each channel. A failure raises."""
        guest = self.neighbour.guest

        def ask(path, port=80):
            answer = guest.request(path, port=port)
            if answer.status != 200 or (port == 80 and json.loads(answer.body)["uuid"] != self.neighbour.instance_id):
                raise ConnectionError(f"{path} gave {answer.status}: {answer.text[:100]}")

        return [partial(ask, "/openstack"), partial(ask, META_DATA), partial(ask, "/", WEB_PORT), partial(_ping, guest)]


def add_largest_trunk(cloud, parent, network):
    """On the `ovs` driver, one record names all the subports. Return the first, which alone can be plugged."""
    vlans = range(2, LARGEST_TRUNK + 1)
    parent.subports = [Port(network, network.allocate(), parent=parent, vlan=n, instance_id="") for n in vlans]
    return cloud.add_subport(parent, network, 1)


def has_its_trunk(port):
    return port.guest.request("/doorstep/v1/trunks").text.count("segmentation_id") == len(port.subports)


def _ping(guest):
    """As every UDP client does, it asks again after a silence."""
    with guest.connect(ECHO_PORT, kind=socket.SOCK_DGRAM, timeout=1) as flow:
        for _ in range(5):
            flow.send(b"ping")
            with contextlib.suppress(TimeoutError):
                return flow.recv(4)
    raise TimeoutError("no datagram came back")


@contextlib.contextmanager
def _flood(scene, path, connections, port=80, closing=False):
    """Both NICs ask as fast as they can."""
    options = ["-t1", f"-d{_MOST_SECONDS}s", f"-c{connections // 2}", "-H", "User-Agent: wrk"]
    options += ["-H", "Connection: close"] if closing else []
    url, log = f"http://{METADATA[4]}:{port}{path}", scene.site.lab.directory / "flood.out"
    with contextlib.ExitStack() as stack:
        for nic in scene.greedy[:2]:
            stack.callback(Daemon("wrk", *options, url, log=log, namespace=nic.guest.namespace).stop)
        yield


@contextlib.contextmanager
def hold(scene, count, port=80, sending=b"", kind=socket.SOCK_STREAM, nics=None):
    """Its ports take turns to connect and send, and never read."""
    ports = scene.greedy[:nics]
    with contextlib.ExitStack() as stack:
        held = []
        for number in range(count):
            with inside(ports[number % len(ports)].guest.namespace):
                connection = stack.enter_context(socket.socket(type=kind))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            connection.settimeout(10)
            with contextlib.suppress(ConnectionError):
                connection.connect((METADATA[4], port))
                connection.sendall(sending)
                held.append(connection)
        yield held


@contextlib.contextmanager
def _trickle(scene):
    stopping = threading.Event()

    def send_slowly(held):
        while not stopping.wait(0.2):
            for connection in held:
                with contextlib.suppress(OSError):
                    connection.send(b"x")

    with hold(scene, 300, sending=b"GET /openstack HTTP/1.1\r\nX: ") as held:
        thread = threading.Thread(target=send_slowly, args=(held,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()


def get(path):
    return f"GET {path} HTTP/1.1\r\nHost: x\r\nUser-Agent: greedy\r\n\r\n".encode()


def _limited(resource):
    return "doorstep_limited_total", {"resource": resource}


_THROTTLED = "doorstep_throttled_requests_total", {"action": "delayed"}
_REFUSED = "doorstep_refused_connections_total", {"channel": "metadata"}
# Each way is a context manager that takes the scene, and the metric that shows the limit at work.
WAYS = {
    "floods on 200 connections": (partial(_flood, path="/openstack", connections=200), _THROTTLED),
    "floods with new connections, 1,000 at a time": (
        partial(_flood, path="/openstack", connections=1000, closing=True),
        _REFUSED,
    ),
    "holds 300 idle connections": (partial(hold, count=300), _REFUSED),
    "trickles on 300 connections": (_trickle, _REFUSED),
    "never reads its user data": (partial(hold, count=140, sending=get(USER_DATA) * 8, nics=2), _THROTTLED),
    "floods its trunk's network data": (partial(_flood, path=NETWORK_DATA, connections=100), _limited("responder")),
    "never reads its trunk's network data": (
        partial(hold, count=70, sending=get(NETWORK_DATA), nics=2),
        _limited("responder"),
    ),
    "never reads its list of trunks": (partial(hold, count=300, sending=get("/doorstep/v1/trunks")), _REFUSED),
    "holds 30 long polls": (
        partial(hold, count=30, sending=get("/doorstep/v1/channels?wait_for_change=true&timeout_sec=5")),
        _limited("long_polls"),
    ),
    "holds 1,100 channel connections": (partial(hold, count=1100, port=WEB_PORT), _limited("channel_connections")),
    "opens 1,100 UDP flows": (
        partial(hold, count=1100, port=ECHO_PORT, sending=b"x", kind=socket.SOCK_DGRAM),
        ("doorstep_udp_evictions_total", {}),
    ),
    "floods a channel with new connections": (
        partial(_flood, path="/", connections=20, port=WEB_PORT, closing=True),
        _limited("backend_ports"),
    ),
}
