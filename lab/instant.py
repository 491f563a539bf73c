"""A stand-in for Nova that costs almost nothing, for floods and long runs."""

import contextlib
import socket

# This is about Nova's largest user data.
USER_DATA_BYTES = 48_000
SLOW_SECONDS = 6
_CONFIG = r"""
global
    nbthread 1
    maxconn 4000
    tune.bufsize 65536
    stats socket {control} level admin
frontend all
    mode http
    timeout client 60s
    timeout tarpit {slow}s
    bind {address}:{port}
    # A tarpit erases the request.
    http-request set-var(txn.instance) req.hdr(x-instance-id)
    http-request set-var(txn.instance,ifnotset) req.hdr(x-caller)
    http-request return status 503 if {{ var(proc.state) -m str failing }}
    http-request return status 503 if {{ var(proc.state) -m str failing_checks }} {{ path / }}
    http-request tarpit status 200 {document} if {{ var(proc.state) -m str slow }}
    http-request return status 200 content-type text/plain file {user_data} if {{ path_end /user_data }}
    http-request return status 200 {network_data} if {{ path_end /network_data.json }}
    http-request return status 200 {document}
"""
_JSON = "content-type application/json"


class InstantUpstream:
    """An HAProxy that answers every request itself. A link in network_data.json has the port ID `parent`."""

    def __init__(self, lab, parent=""):
        self.lab, self.address, self.port = lab, lab.address, lab.free_port()
        config = lab.directory / f"upstream{self.port}.cfg"
        self._control, user_data = config.with_suffix(".sock"), config.with_suffix(".data")
        user_data.write_bytes(b"x" * USER_DATA_BYTES)
        text = _CONFIG.format(
            address=self.address,
            port=self.port,
            control=self._control,
            slow=SLOW_SECONDS,
            user_data=user_data,
            document=f"""{_JSON} lf-string '{{"uuid": "%[var(txn.instance)]", "meta": {{}}}}'""",
            network_data=f"""{_JSON} string '{{"links": [{{"id": "tap", "vif_id": "{parent}"}}], "networks": []}}'""",
        )
        config.write_text(text)
        self._daemon = lab.daemon(config.stem, "haproxy", "-f", config)
        self._wait_listening()

    def __str__(self):
        return f"{self.address}:{self.port}"

    def start(self):
        self._daemon.start()
        self._wait_listening()

    def stop(self):
        self._daemon.stop()

    @contextlib.contextmanager
    def being(self, state):
        """The state is "slow", "failing" or "failing_checks"."""
        self._set_state(state)
        try:
            yield
        finally:
            self._set_state("well")

    def _set_state(self, state):
        with socket.socket(socket.AF_UNIX) as control:
            control.connect(str(self._control))
            control.sendall(f"experimental-mode on; set var proc.state str({state})\n".encode())
            if refusal := control.makefile().read().strip():
                raise RuntimeError(refusal)

    def _wait_listening(self):
        self._daemon.wait_until(lambda: self.lab.is_listening(self.port), "the upstream")
