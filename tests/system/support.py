import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from doorstep.common.errors import HostError
from lab.system import wait_until
from lab.traffic import META_DATA

# The switch answers these in the loop in which it forwards, and a handshake takes it about six turns of that.
_CONTROL_ROUNDS = 15
_FAILURE = re.compile(
    r"Traceback.*|a request failed.*|.*is imported without root|Lua function.*|Lua task.*"
    r"|\[WARNING\].* config :(?! Server \S+ is DOWN).*"
)
only_ovn = pytest.mark.parametrize("shared_site", ["ovn"], indirect=True, scope="module")
only_ovs = pytest.mark.parametrize("shared_site", ["ovs"], indirect=True, scope="module")


def assert_no_failure_is_logged(lab):
    """This reads the logs of every agent, responder, HAProxy and issuer."""
    for log in (*lab.directory.glob("*-doorstep*.log"), *lab.directory.glob("*/doorstep/state/doorstep/*.log*")):
        assert not _FAILURE.findall(log.read_text(errors="replace")), log.name


def who(guest, **options):
    answer = guest.request(META_DATA, **options)
    assert answer.status == 200
    return json.loads(answer.body)["uuid"]


def is_silent(guest, **options):
    """Not even a reset comes back, in a time in which the switch answers the control far more often than it need."""
    for seconds in (0.5, 2, 8, 32):
        with ThreadPoolExecutor(1) as pool:
            attempt, rounds = pool.submit(lambda s=seconds: guest.connect(timeout=s, **options).close()), 0
            while not attempt.done() and rounds < _CONTROL_ROUNDS:
                guest.host.run("ovs-appctl", "version")
                rounds += 1
        if not isinstance(error := attempt.exception(), TimeoutError):
            # This is the guest's own kernel, after its ARP requests went unanswered.
            return getattr(error, "strerror", None) == "No route to host"
        if rounds == _CONTROL_ROUNDS:
            return True
    raise RuntimeError("the machine is too busy to show silence")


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
