"""Many guests that ask at a steady pace, from a process of their own, with every answer checked."""

import base64
import json
import re
import socket
import subprocess
import sys
import threading
import time
from collections import Counter

from lab.guest import METADATA
from lab.system import inside, wait_until
from lab.traffic import META_DATA

# This is within a VM's default limit.
REQUESTS_A_SECOND = 90
_REQUESTS_A_CONNECTION = 10
# This is cloud-init's time-out.
_SECONDS = 10
_REQUEST = f"GET {META_DATA} HTTP/1.1\r\nHost: {METADATA[4]}\r\nUser-Agent: crowd\r\n\r\n".encode()
_FOR_A_TOKEN = b"GET /doorstep/v1/identity?audience=a HTTP/1.1\r\nUser-Agent: crowd\r\nMetadata: true\r\n\r\n"


class Crowd:
    """Half of the guests use each IP family. The process ends with its input, and so with this one."""

    def __init__(self, ports, holder=None):
        """`holder` asks for identity tokens instead."""
        guests = [(port.guest.namespace, port.instance_id, (4, 6)[number % 2]) for number, port in enumerate(ports)]
        guests += [(holder.guest.namespace, holder.instance_id, 4, True)] if holder else []
        command = [sys.executable, "-m", __name__, json.dumps(guests)]
        self._askers = len(ports)
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=1, text=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate(timeout=60)

    def counts(self):
        """Return each guest's number of "requests", and a Counter of the "failures" and of the "wrong" answers."""
        self._process.stdin.write("\n")
        requests, failures, wrong = json.loads(self._process.stdout.readline())
        return {"requests": requests, "failures": Counter(failures), "wrong": Counter(wrong)}

    def wait_for_more(self, count=2):
        targets = [done + count for done in self.counts()["requests"][: self._askers]]
        wait_until(lambda: all(map(int.__ge__, self.counts()["requests"], targets)), "every guest to ask again", 60)


class _Asker:
    def __init__(self, namespace, instance_id, family, wants_tokens=False):
        self._request, self._pause = (_FOR_A_TOKEN, 1.5) if wants_tokens else (_REQUEST, 1 / REQUESTS_A_SECOND)
        self.requests, self.failures, self.wrong = 0, [], []
        self._instance_id, self._family, self._connection = instance_id, family, None
        threading.Thread(target=self._run, args=(namespace,), daemon=True).start()

    def _run(self, namespace):
        with inside(namespace):
            while True:
                started, stays_open = time.monotonic(), False
                try:
                    stays_open = self._ask()
                except (OSError, ValueError) as error:
                    self.failures.append(repr(error))
                self.requests += 1
                if self._connection and not (stays_open and self.requests % _REQUESTS_A_CONNECTION):
                    self._connection.close()
                    self._connection = None
                time.sleep(max(0, started + self._pause - time.monotonic()))

    def _ask(self):
        """Return True if the connection can be used again."""
        if self._connection is None:
            self._connection = socket.socket(socket.AF_INET if self._family == 4 else socket.AF_INET6)
            self._connection.settimeout(_SECONDS)
            scope = (0, socket.if_nametoindex("eth0")) if self._family == 6 else ()
            self._connection.connect((METADATA[self._family], 80, *scope))
        self._connection.sendall(self._request)
        head, body = self._read_answer()
        if (status := head.split()[1]) != b"200":
            raise ValueError(f"status {status.decode()}")
        if self._request is _FOR_A_TOKEN:
            body = base64.urlsafe_b64decode(body.split(b".")[1] + b"==").replace(b'"instance_id"', b'"uuid"')
        if json.loads(body)["uuid"] != self._instance_id:
            self.wrong.append(body.decode())
        return b"connection: close" not in head and self._request is _REQUEST

    def _read_answer(self):
        """http.client would take most of a core at this pace."""
        received = b""
        while more := self._connection.recv(65536):
            received += more
            head, ended, body = received.partition(b"\r\n\r\n")
            length = re.search(rb"content-length: (\d+)", head := head.lower())
            if ended and length and len(body) >= int(length[1]):
                return head, body
        raise ConnectionError("closed with no answer")


def main():
    askers = [_Asker(*guest) for guest in json.loads(sys.argv[1])]
    for _ in sys.stdin:
        failures = Counter(each for asker in askers for each in list(asker.failures))
        wrong = Counter(each for asker in askers for each in list(asker.wrong))
        print(json.dumps([[asker.requests for asker in askers], failures, wrong]), flush=True)


if __name__ == "__main__":
    main()
