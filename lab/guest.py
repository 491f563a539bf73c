"""A guest: a network namespace with one interface, whose other end is a host's tap."""

import contextlib
import errno
import http.client
import socket
from dataclasses import dataclass
from pathlib import Path

from lab.system import HAS_IPV6, inside, ip, run, sysctl, wait_until

# Only ever dialled from inside a guest, whose sole link leads to a lab host.
METADATA = {4: "169.254.169.254", 6: "fe80::a9fe:a9fe"}
_IFA_F_TENTATIVE = 0x40


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()


def ask_once(client, method, path, body=None, headers=None):
    with contextlib.closing(client):
        client.request(method, path, body, headers or {})
        response = client.getresponse()
        return Answer(response.status, response.headers, response.read())


class Guest:
    """Not yet on any bridge: plug `tap` into one. With no `via`, the metadata address is on-link.

    With `beside`, this is a second NIC of that guest, whose route to the metadata address stays as it is.
    """

    def __init__(self, host, mac, cidrs, via=None, mtu=1500, beside=None):
        self.host, self.mac, self.cidrs = host, mac, list(cidrs)
        self.namespace = beside.namespace if beside else host.lab.add_namespace("vm")
        self.tap = host.lab.unique("tvm") if beside else "t" + self.namespace
        # The interface that holds the addresses.
        self.device = nic = "eth1" if beside else "eth0"
        sysctl(self.namespace, ipv6__conf__default__accept_dad=0, ipv6__conf__default__router_solicitations=0)
        ip(
            f"link add {self.tap} mtu {mtu} type veth peer name {nic} address {mac} mtu {mtu} netns {self.namespace}",
            f"link set {self.tap} arp off up",
            namespace=host.namespace,
        )
        # The userspace datapath does not fill in offloaded checksums.
        self.run("ethtool", "-K", nic, "tx", "off")
        usable = [cidr for cidr in self.cidrs if HAS_IPV6 or ":" not in cidr]
        lines = [f"link set {nic} up", *(f"address add {cidr} dev {nic}" for cidr in usable)]
        if any("." in cidr for cidr in self.cidrs) and not beside:
            lines.append(f"route add {METADATA[4]} {f'via {via}' if via else ''} dev {nic}")
        ip(*lines, namespace=self.namespace)

    @property
    def address(self):
        return self.cidrs[0].partition("/")[0]

    def run(self, *command, **options):
        return run(*command, namespace=self.namespace, **options)

    def wait_for_ipv6(self):
        """Even with no duplicate detection, a new address is tentative until a kernel thread gets to it."""

        def is_settled():
            with inside(self.namespace):
                rows = map(str.split, Path("/proc/thread-self/net/if_inet6").read_text().splitlines())
            return not any(device == self.device and int(flags, 16) & _IFA_F_TENTATIVE for *_, flags, device in rows)

        try:
            wait_until(is_settled, f"the IPv6 addresses of {self.namespace}")
        except TimeoutError as error:
            # Callers take a time-out for the host's silence.
            raise RuntimeError(error) from None

    def connect(self, port=80, family=4, kind=socket.SOCK_STREAM, timeout=10.0, source=None):
        """A socket of this guest, connected to the metadata address. Any thread may use it."""
        if family == 6:
            self.wait_for_ipv6()
        with inside(self.namespace):
            connection = socket.socket(socket.AF_INET if family == 4 else socket.AF_INET6, kind)
            scope = (0, socket.if_nametoindex(self.device)) if family == 6 else ()
        try:
            connection.settimeout(timeout)
            if source:
                connection.bind((source, 0, *scope))
            connection.connect((METADATA[family], port, *scope))
        except OSError:
            connection.close()
            raise
        return connection

    def http(self, port=80, family=4, timeout=10.0, source=None, connect_timeout=None):
        """One HTTP connection, which never silently opens another."""
        client = http.client.HTTPConnection(METADATA[family], port)
        client.auto_open = 0
        client.sock = self.connect(port, family, timeout=connect_timeout or timeout, source=source)
        client.sock.settimeout(timeout)
        return client

    def request(self, path, method="GET", body=None, headers=None, **options):
        return ask_once(self.http(**options), method, path, body, headers)

    def answer_or_none(self, path="/openstack", timeout=0.3, **options):
        try:
            return self.request(path, timeout=timeout, **options)
        except (OSError, http.client.HTTPException):
            return None

    def first_answer(self, path, **options):
        """Return None for silence or 503. A refusal or a reset raises."""
        try:
            answer = self.request(path, **options)
        except OSError as error:
            # The guest's own kernel says the second, after its ARP requests went unanswered.
            if isinstance(error, TimeoutError) or error.errno == errno.EHOSTUNREACH:
                return None
            raise
        return None if answer.status == 503 else answer

    def wait_served(self, path="/openstack", within=20.0, **options):
        def served():
            answer = self.answer_or_none(path, **options)
            return answer if answer and answer.status == 200 else None

        return wait_until(served, f"an answer to {path} in {self.namespace}", within)

    def pings(self, family=4, source=None, timeout=1):
        """Whether the metadata address answers one echo request."""
        if family == 6:
            self.wait_for_ipv6()
        target = METADATA[4] if family == 4 else f"{METADATA[6]}%{self.device}"
        options = "-n", "-c", 1, "-W", timeout, *(("-I", source) if source else ())
        done = self.run("ping", *options, target, check=False)
        if done.returncode > 1:
            raise RuntimeError(f"ping failed: {done.stderr}")
        return done.returncode == 0

    @contextlib.contextmanager
    def impatient(self):
        """Repeat an unanswered ARP request or solicitation after 10 ms, not after a second."""
        keys = ("ipv4__neigh__eth0__retrans_time_ms", "ipv6__neigh__eth0__retrans_time_ms")
        sysctl(self.namespace, **dict.fromkeys(keys, 10))
        try:
            yield
        finally:
            sysctl(self.namespace, **dict.fromkeys(keys, 1000))

    def destroy(self):
        self.host.lab.remove_namespace(self.namespace)
