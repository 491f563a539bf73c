"""This client finds the metadata service and fetches its documents."""

import http.client
import json
import os
import random
import re
import socket
import time
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple, TypeVar

from doorstep.guest.documents import METADATA_IPV4, METADATA_IPV6, Unavailable
from doorstep.guest.interfaces import Interface, read_interfaces
from doorstep.guest.system import printable
from doorstep.guest.topology import Topology

TRUNKS_PATH = "/doorstep/v1/trunks"
CHANNELS_PATH = "/doorstep/v1/channels"
IDENTITY_PATH = "/doorstep/v1/identity"
TOKEN_PATH, TOKEN_HEADER, TOKEN_SECONDS = "/latest/api/token", "X-aws-ec2-metadata-token", 21600
CONNECT_SECONDS = 3
# The service holds a request for up to 10 s while it is not ready.
ANSWER_SECONDS = 15
MAX_BACKOFF_SECONDS = 30
MAX_ANSWER_BYTES = 32 << 20
T = TypeVar("T")


class Endpoint(NamedTuple):
    """An endpoint is an address of the service, and the interface and source address to ask it from."""

    host: str
    port: int = 80
    interface: Optional[Interface] = None
    source: Optional[str] = None

    def __str__(self) -> str:
        where = f" on {self.interface.name}" if self.interface else ""
        return self.host + where + (f" from {self.source}" if self.source else "")


def metadata_endpoints(interfaces: Sequence[Interface]) -> List[Endpoint]:
    uplinks = Topology(interfaces).uplinks()
    endpoints = [Endpoint(METADATA_IPV4)]
    endpoints += [Endpoint(METADATA_IPV6, interface=each) for each in uplinks if any(":" in c for c in each.cidrs)]
    for interface in uplinks:
        if any("." in cidr for cidr in interface.cidrs):
            endpoints.append(Endpoint(METADATA_IPV4, interface=interface))
        # Port security drops a link-local source that is not derived from the MAC.
        sources = [cidr.split("/")[0] for cidr in interface.cidrs if ":" in cidr and not cidr.startswith("fe80:")]
        endpoints += [Endpoint(METADATA_IPV6, interface=interface, source=source) for source in sources[:2]]
    return endpoints


def connect(endpoint: Endpoint) -> socket.socket:
    if endpoint.interface is None:
        return socket.create_connection((endpoint.host, endpoint.port), CONNECT_SECONDS)
    is_ipv6 = ":" in endpoint.host
    connection = socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    try:
        connection.settimeout(CONNECT_SECONDS)
        if endpoint.source:
            connection.bind((endpoint.source, 0))
        if is_ipv6:
            connection.connect((endpoint.host, endpoint.port, 0, endpoint.interface.ifindex))
        else:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(endpoint.interface.name))
            connection.connect((endpoint.host, endpoint.port))
    except OSError:
        connection.close()
        raise
    return connection


def send(
    connection: socket.socket, endpoint: Endpoint, method: str, path: str, headers: Dict[str, str]
) -> http.client.HTTPResponse:
    client = http.client.HTTPConnection(endpoint.host, endpoint.port)
    client.sock = connection
    client.request(method, path, headers={"User-Agent": "doorstep-guest", **headers})
    return client.getresponse()


def ask_for_token(endpoint: Endpoint) -> Dict[str, str]:
    """Return the header that carries a session token, or none where the policy gives this caller none."""
    lifetime = {TOKEN_HEADER + "-ttl-seconds": str(TOKEN_SECONDS)}
    with connect(endpoint) as connection:
        try:
            with send(connection, endpoint, "PUT", TOKEN_PATH, lifetime) as response:
                token = response.read(4096).decode("latin-1")
        except (OSError, http.client.HTTPException):
            # In a container, a hop limit stops the answer.
            return {}
    return {TOKEN_HEADER: token} if response.status == 200 and re.fullmatch(r"[!-~]+", token) else {}


class Refusal(Unavailable):
    """The service has turned the request down, and would do so again."""


def from_json(body: bytes) -> object:
    try:
        return json.loads(body.decode())
    except (ValueError, RecursionError):
        raise Unavailable("the answer is not complete JSON") from None


class Service:
    """The client opens its own sockets, so proxy variables and redirects have no effect."""

    def __init__(self, chosen: Optional[Endpoint]) -> None:
        self._chosen = chosen
        self._last_good = ""
        # Each endpoint maps to the headers that carry its session token, and to when that is renewed.
        self._tokens: Dict[str, Tuple[Dict[str, str], float]] = {}

    def get(
        self, path: str, held_seconds: int = 0, decode: Callable[[bytes], object] = from_json
    ) -> Tuple[object, str]:
        """Return the document at `path` and its ETag, from the first endpoint that answers."""
        interfaces = [] if self._chosen else read_interfaces()
        endpoints = [self._chosen] if self._chosen else metadata_endpoints(interfaces)
        on_vlans = Topology(interfaces).subport_addresses()
        reasons, refusals, may_pass = [], 0, False
        for endpoint in sorted(endpoints, key=lambda endpoint: str(endpoint) != self._last_good):
            try:
                token = self._token(endpoint)
                with connect(endpoint) as connection:
                    # A subport is told of no trunks, which would read as "remove them all".
                    is_tagged = not endpoint.interface and connection.getsockname()[0] in on_vlans
                    if is_tagged and path.startswith(TRUNKS_PATH):
                        raise Unavailable("its route leads through a VLAN")
                    connection.settimeout(held_seconds + ANSWER_SECONDS)
                    body, etag = self._exchange(connection, endpoint, path, token)
                    answer = decode(body), etag
            except (OSError, http.client.HTTPException, Unavailable) as error:
                if isinstance(error, Refusal):
                    refusals += 1
                elif isinstance(error, Unavailable):
                    may_pass = True
                reasons.append(f"{endpoint}: {printable(getattr(error, 'strerror', None) or error)[:200]}")
            else:
                self._last_good = str(endpoint)
                return answer
        kind = Refusal if refusals and not may_pass else Unavailable
        raise kind(f"no usable answer from the metadata service ({'; '.join(reasons)})")

    def _token(self, endpoint: Endpoint) -> Dict[str, str]:
        known = self._tokens.get(str(endpoint))
        if known is None or time.monotonic() > known[1]:
            known = self._tokens[str(endpoint)] = ask_for_token(endpoint), time.monotonic() + TOKEN_SECONDS / 2
        return known[0]

    def _exchange(
        self, connection: socket.socket, endpoint: Endpoint, path: str, token: Dict[str, str]
    ) -> Tuple[bytes, str]:
        with send(connection, endpoint, "GET", path, {"Metadata": "true", **token}) as response:
            if response.status == 401:
                del self._tokens[str(endpoint)]
            if response.status in (400, 403):
                raise Refusal(f"HTTP {response.status}: {response.read(200).decode('latin-1').strip()}")
            if response.status == 404 and path.startswith(IDENTITY_PATH):
                raise Refusal("HTTP 404; this cloud has no issuer of identity tokens")
            if response.status != 200:
                hint = "; does this cloud run Doorstep?" if response.status == 404 else ""
                raise Unavailable(f"HTTP {response.status}{hint}")
            return response.read(MAX_ANSWER_BYTES), response.getheader("ETag", "")


def backoff() -> Iterator[float]:
    """Yield growing pauses, with jitter so that a host's guests do not all return at once."""
    pause = 0.5
    while True:
        yield pause * random.uniform(0.75, 1.0)
        pause = min(pause * 2, MAX_BACKOFF_SECONDS)


def fetch(url: Optional[Endpoint], timeout: int, path: str, parse: Callable[[object], T]) -> Tuple[object, T]:
    service, pauses = Service(url), backoff()
    deadline = time.monotonic() + timeout
    while True:
        try:
            document, _ = service.get(path)
            return document, parse(document)
        except Unavailable:
            pause = next(pauses)
            if time.monotonic() + pause > deadline:
                raise
            time.sleep(pause)
