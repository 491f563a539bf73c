"""An HTTP server that checks identity as Nova does, shows what it received, and fails on request.

Real Nova is in `lab.openstack`. This one is for what real Nova cannot do: echo, stall and break.
"""

import contextlib
import hmac
import json
import socket
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lab.agent import SECRET


@dataclass
class Received:
    method: str
    path: str
    headers: list
    body: bytes

    def header(self, name):
        return [value for key, value in self.headers if key.lower() == name.lower()]


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *_):
        """Clients that vanish are part of the tests."""


class Upstream:
    """`script(received)` may return (status, headers, body) in place of the usual answer."""

    def __init__(self, lab, tls=None, secret=SECRET):
        self.address, self.port = lab.address, lab.free_port()
        self.secret, self.script = secret, None
        # If set, this is the status of every answer but the list of versions, which needs no database.
        self.fails_with = None
        self.received = []
        # These count every connection and every request, Doorstep's own too.
        self.accepted = self.requests = 0
        self.tls, self._server = tls, None
        self.connections = set()
        self.start()
        lab.on_close(self.stop)

    def start(self):
        upstream = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True
            # The head leaves with the body, so that stopping the server breaks off no answer by chance.
            wbufsize = -1

            def handle(self):
                upstream.accepted += 1
                upstream.connections.add(self.connection)
                try:
                    super().handle()
                finally:
                    upstream.connections.discard(self.connection)

            def answer(self):
                received = Received(self.command, self.path, self.headers.items(), self.read_body())
                status, headers, body = upstream._answer(received)
                self.send_response(status)
                framing = {} if "Transfer-Encoding" in headers else {"Content-Length": len(body)}
                for name, value in {**framing, **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

            def read_body(self):
                if "Transfer-Encoding" not in self.headers:
                    return self.rfile.read(int(self.headers.get("Content-Length", 0)))
                body = b""
                while size := int(self.rfile.readline(), 16):
                    body += self.rfile.read(size + 2)[:-2]
                self.rfile.readline()
                return body

            def log_message(self, *_):
                pass

            do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

        self._server = _Server((self.address, self.port), Handler)
        if self.tls:
            self._server.socket = self.tls.wrap_socket(
                self._server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __str__(self):
        return f"{self.address}:{self.port}"

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _answer(self, received):
        self.requests += 1
        # `doorstep status` and `doorstep trace` ask too, and are no part of what a test sends.
        is_probe = received.header("User-Agent") == ["doorstep-probe"]
        if received.path != "/" and not is_probe:
            self.received.append(received)
        if self.script and not is_probe and (scripted := self.script(received)):
            return scripted
        if received.path == "/":
            return 200, {}, b"latest"
        if self.fails_with:
            return self.fails_with, {}, b"no"
        [instance_id] = received.header("X-Instance-ID") or [""]
        if self.secret is not None:
            expected = hmac.new(self.secret.encode(), instance_id.encode(), "sha256").hexdigest()
            if received.header("X-Instance-ID-Signature") != [expected]:
                return 403, {}, b"wrong signature"
        document = {"uuid": instance_id, "project_id": "".join(received.header("X-Tenant-ID")), "meta": {}}
        return 200, {"Content-Type": "application/json"}, json.dumps(document).encode()
