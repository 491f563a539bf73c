"""Serving an OpenStack API with gunicorn, and calling it."""

import json
import urllib.error
import urllib.request

PATIENCE = 600


class Api:
    """One worker serves `module`. Call `wait` before use."""

    def __init__(self, lab, name, venv, module, port, env, threads=4):
        self.lab, self.name = lab, name
        self.address, self.port = lab.address, port
        self.url = f"http://{self.address}:{port}"
        self.server = lab.daemon(
            name,
            *(venv.program("gunicorn"), f"--bind={self.address}:{port}", f"--threads={threads}"),
            # A client that reuses a connection just as the server closes it would fail now and then.
            *("--keep-alive=0", f"--timeout={PATIENCE}", "--no-control-socket", f"lab_wsgi:load({module!r})"),
            env=venv.env | env,
        )

    def wait(self):
        self.server.wait_until(lambda: self.lab.is_listening(self.port), f"{self.name} to listen", PATIENCE)
        try:
            self.send("GET", "/")
        except OSError as error:
            raise RuntimeError(f"{self.name} does not answer:\n{self.server.output()[-4000:]}") from error

    def send(self, method, path, body=None, headers=None):
        """Return the answer's headers and bytes. A `body` that is not bytes goes as JSON."""
        kind = "application/octet-stream" if isinstance(body, bytes) else "application/json"
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": kind, **(headers or {})}, method=method
        )
        try:
            with urllib.request.urlopen(request, timeout=PATIENCE) as answer:
                return answer.headers, answer.read()
        except urllib.error.HTTPError as error:
            # An API's root lists its versions with status 300.
            if error.code == 300:
                return error.headers, error.read()
            raise RuntimeError(f"{self.name}: {method} {path}: {error.code} {error.read().decode()}") from None

    def call(self, token, method, path, body=None):
        return json.loads(self.send(method, path, body, {"X-Auth-Token": token})[1] or "null")
