"""Many guests that ask at a steady pace, from a process of their own, with every answer checked."""

import base64
import contextlib
import http.client
import json
import re
import socket
import ssl
import subprocess
import sys
import threading
import time
from collections import Counter

import dns.message
import dns.rcode

from lab.guest import METADATA
from lab.system import inside, wait_until
from lab.traffic import META_DATA

# The first is the name of a channel that is open to all, and the second of one that is open to none.
OPEN_NAME, CLOSED_NAME = "mirror.example", "closed.example"
EXPORTER_PORT = 9100
_REQUESTS_A_CONNECTION = 10
# This is cloud-init's time-out.
_SECONDS = 10


class Crowd:
    """Half of the guests use each IP family. The process ends with its input, and so with this one."""

    def __init__(self, errands):
        """Each errand is a key of `ERRANDS`, a port, and whatever else that kind needs."""
        guests = [
            (kind, port.guest.namespace, port.instance_id, (4, 6)[number % 2], *more)
            for number, (kind, port, *more) in enumerate(errands)
        ]
        command = [sys.executable, "-m", __name__, json.dumps(guests, default=str)]
        self._kinds = [kind for kind, *_ in errands]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=1, text=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate(timeout=60)

    def counts(self):
        """Return each errand's number of "requests", and a Counter of the "failures" and of the "wrong" answers.

        A failure's text begins with its kind of errand.
        """
        self._process.stdin.write("\n")
        requests, failures, wrong = json.loads(self._process.stdout.readline())
        return {"requests": requests, "failures": Counter(failures), "wrong": Counter(wrong)}

    def wait_for_more(self, count=2):
        """The slow errands are not waited for."""
        is_quick = [ERRANDS[kind].PAUSE == _Errand.PAUSE for kind in self._kinds]
        targets = [done + count * quick for done, quick in zip(self.counts()["requests"], is_quick, strict=True)]
        wait_until(lambda: all(map(int.__ge__, self.counts()["requests"], targets)), "every guest to ask again", 60)


class _Errand:
    """`_ask` returns what it got and what it should have got."""

    # This is within a VM's default limit.
    PAUSE = 1 / 90

    def __init__(self, kind, namespace, instance_id, family):
        self.requests, self.failures, self.wrong = 0, [], []
        self._kind, self._namespace, self._instance_id, self._family = kind, namespace, instance_id, family
        self._connection = None

    def run(self):
        while True:
            started = time.monotonic()
            try:
                got, right = self._ask()
                if got != right:
                    self.wrong.append(f"{self._kind}: {got} for {right}")
            except (OSError, ValueError, http.client.HTTPException) as error:
                self.failures.append(f"{self._kind}: {error!r}")
                self._close()
            self.requests += 1
            if self.requests % _REQUESTS_A_CONNECTION == 0:
                self._close()
            time.sleep(max(0, started + self.PAUSE - time.monotonic()))

    def _connect(self, port, kind=socket.SOCK_STREAM, seconds=_SECONDS):
        if self._connection is None:
            with inside(self._namespace):
                self._connection = socket.socket(socket.AF_INET if self._family == 4 else socket.AF_INET6, kind)
                scope = (0, socket.if_nametoindex("eth0")) if self._family == 6 else ()
            self._connection.settimeout(seconds)
            self._connection.connect((METADATA[self._family], port, *scope))
        return self._connection

    def _close(self):
        if self._connection:
            self._connection.close()
        self._connection = None

    def _get(self, path, header):
        """http.client would take most of a core at this pace."""
        connection, received = self._connect(80), b""
        connection.sendall(f"GET {path} HTTP/1.1\r\n{header}\r\nUser-Agent: crowd\r\n\r\n".encode())
        while more := connection.recv(65536):
            received += more
            head, ended, body = received.partition(b"\r\n\r\n")
            length = re.search(rb"content-length: (\d+)", head := head.lower())
            if ended and length and len(body) >= int(length[1]):
                if (status := head.split()[1]) != b"200":
                    raise ValueError(f"status {status.decode()}")
                if b"connection: close" in head:
                    self._close()
                return body
        raise ConnectionError("closed with no answer")


class _Metadata(_Errand):
    def _ask(self):
        return json.loads(self._get(META_DATA, f"Host: {METADATA[4]}"))["uuid"], self._instance_id


class _Token(_Errand):
    PAUSE = 1.5

    def _ask(self):
        token = self._get("/doorstep/v1/identity?audience=a", "Metadata: true")
        self._close()
        return json.loads(base64.urlsafe_b64decode(token.split(b".")[1] + b"=="))["instance_id"], self._instance_id


class _Named(_Errand):
    """The channel must send `X-Caller: named {instance_id}`, which its backend gives back."""

    def _ask(self):
        return json.loads(self._get("/", f"Host: {OPEN_NAME}"))["uuid"], f"named {self._instance_id}"


class _Resolver(_Errand):
    def _ask(self):
        """As every resolver does, it asks again after a silence or a refusal, from a new port."""
        name, right = (OPEN_NAME, f"NOERROR {METADATA[4]}") if self.requests % 2 else (CLOSED_NAME, "REFUSED")
        for _ in range(_SECONDS):
            with contextlib.suppress(TimeoutError):
                flow = self._connect(53, socket.SOCK_DGRAM, 1)
                flow.send(dns.message.make_query(name, "A").to_wire())
                try:
                    answer = dns.message.from_wire(flow.recv(512))
                except ConnectionRefusedError:
                    time.sleep(1)
                else:
                    records = (str(record) for each in answer.answer for record in each)
                    return " ".join((dns.rcode.to_text(answer.rcode()), *records)), right
            self._close()
        raise TimeoutError("no answer")


class _Scrape(_Errand):
    """The guest exports its own ID, and a caller fetches that from the host's listener."""

    PAUSE = 0.25

    def __init__(self, kind, namespace, instance_id, family, address, path, ca, certificate):
        super().__init__(kind, namespace, instance_id, family)
        self._address, self._path, self._tls = address, path, ssl.create_default_context(cafile=ca)
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._tls.load_cert_chain(certificate)
        with inside(namespace):
            server = socket.create_server(("", EXPORTER_PORT))
        threading.Thread(target=self._export, args=(server,), daemon=True).start()

    def _export(self, server):
        while True:
            with contextlib.suppress(OSError), server.accept()[0] as connection:
                connection.settimeout(_SECONDS)
                connection.recv(4096)
                connection.sendall(f"HTTP/1.0 200 OK\r\nContent-Length: 36\r\n\r\n{self._instance_id}".encode())

    def _ask(self):
        if self._connection is None:
            self._connection = http.client.HTTPSConnection(self._address, timeout=_SECONDS, context=self._tls)
        self._connection.request("GET", self._path)
        if (answer := self._connection.getresponse()).status != 200:
            raise ValueError(f"status {answer.status}")
        return answer.read().decode(), self._instance_id


ERRANDS = {"metadata": _Metadata, "token": _Token, "named": _Named, "resolver": _Resolver, "scrape": _Scrape}


def main():
    errands = [ERRANDS[each[0]](*each) for each in json.loads(sys.argv[1])]
    for errand in errands:
        threading.Thread(target=errand.run, daemon=True).start()
    for _ in sys.stdin:
        failures = Counter(each for errand in errands for each in list(errand.failures))
        wrong = Counter(each for errand in errands for each in list(errand.wrong))
        print(json.dumps([[errand.requests for errand in errands], failures, wrong]), flush=True)


if __name__ == "__main__":
    main()
