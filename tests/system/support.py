import json
import socket

import pytest

from doorstep.common.errors import HostError
from lab.system import wait_until
from lab.traffic import META_DATA

only_ovn = pytest.mark.parametrize("shared_site", ["ovn"], indirect=True, scope="module")
only_ovs = pytest.mark.parametrize("shared_site", ["ovs"], indirect=True, scope="module")


def who(guest, **options):
    answer = guest.request(META_DATA, **options)
    assert answer.status == 200
    return json.loads(answer.body)["uuid"]


def is_silent(guest, **options):
    """Not even a reset comes back."""
    try:
        guest.connect(timeout=0.5, **options).close()
    except TimeoutError:
        return True
    except OSError as error:
        # The guest's own kernel, after its ARP requests went unanswered.
        return error.strerror == "No route to host"
    return False


def echoes(connection, message=b"ping"):
    try:
        connection.send(message)
        return connection.recv(65535).endswith(message)
    except OSError:
        return False


def udp(guest, port, timeout=1.0, **options):
    return guest.connect(port, kind=socket.SOCK_DGRAM, timeout=timeout, **options)


def reaches(guest, port, kind=socket.SOCK_STREAM, timeout=1.0, **options):
    try:
        with guest.connect(port, kind=kind, timeout=timeout, **options) as connection:
            return echoes(connection)
    except OSError:
        return False


def wait_reaches(guest, port, **options):
    wait_until(lambda: reaches(guest, port, **options), f"port {port} to answer", 60)


def read_exactly(connection, size):
    data = b""
    while len(data) < size and (more := connection.recv(size - len(data))):
        data += more
    return data


def nova_is_down(site):
    try:
        return any(row["svname"] == "nova0" and row["status"].startswith("DOWN") for row in site.haproxy.statistics())
    except HostError:
        return False
