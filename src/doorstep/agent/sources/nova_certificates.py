"""Verify the certificate of a Nova that is given by address, which HAProxy cannot do.

HAProxy matches only names. So the agent checks that the certificate lists the address, as the stock
agent would, and HAProxy then holds the server to that certificate's name.
"""

import contextlib
import re
import socket
import ssl
import threading
import time
from collections.abc import Callable, Container, Mapping
from typing import Any

import msgspec

from doorstep.agent.snapshot import Pin
from doorstep.common.config import credentials
from doorstep.common.config.settings import Nova
from doorstep.common.contracts import paths
from doorstep.common.contracts.proxy import CHECK_SECONDS
from doorstep.common.errors import HostError
from doorstep.common.model.channels import Credentials, Endpoint
from doorstep.hypervisor.state import StateDirectory

_CONNECT_SECONDS, _IDLE_SECONDS = 10.0, 600.0
# An answer within this time is in the first configuration, which saves a reload.
_PATIENCE_SECONDS = 0.2
_PLAIN_NAME = re.compile(r"[A-Za-z0-9*][A-Za-z0-9*._:-]{0,252}")


# This returns the addresses of Nova that are failing HAProxy's checks.
Failing = Callable[[], Container[str]]


class NovaCertificates:
    """An address keeps its pin while Nova is out of reach, across a restart too."""

    def __init__(self, directory: StateDirectory, wake: Callable[[], None], failing: Failing) -> None:
        self._directory, self._wake, self._failing = directory, wake, failing
        # Each address maps to its pin, or to the reason that its certificate was refused.
        self._verdicts: dict[str, Pin | str] = {}
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            self._verdicts |= msgspec.json.decode(directory.read(paths.NOVA_PINS) or b"{}", type=dict[str, Pin])
        self._saved: Mapping[str, Pin | str] = dict(self._verdicts)
        self._checks: dict[Endpoint, tuple[threading.Thread, float]] = {}
        # Each address was last checked with these credentials, and is due again at this time.
        self._last: dict[Endpoint, tuple[Credentials, float]] = {}

    def follow(self, nova: Nova, trusted: Credentials) -> Mapping[str, Pin | str]:
        """Check each address again and again, since another server may have taken it."""
        now, interval = time.monotonic(), nova.check_interval or CHECK_SECONDS
        for endpoint in nova.verified_by_address:
            thread, started = self._checks.get(endpoint, (None, 0.0))
            if thread is None or (now - started >= interval and not thread.is_alive()):
                work = self._check if nova.check_interval else self._check_if_in_doubt
                check = threading.Thread(target=work, args=(endpoint, trusted), daemon=True)
                self._checks[endpoint] = check, now
                check.start()
                check.join(0 if thread else _PATIENCE_SECONDS)
        verdicts = {key: self._verdicts[key] for key in map(str, nova.verified_by_address) if key in self._verdicts}
        if verdicts != self._saved:
            self._saved = verdicts
            pins = {key: each for key, each in verdicts.items() if isinstance(each, Pin)}
            with contextlib.suppress(HostError):
                self._directory.write(paths.NOVA_PINS, msgspec.json.encode(pins))
        return verdicts

    def _check_if_in_doubt(self, endpoint: Endpoint, trusted: Credentials) -> None:
        """HAProxy refuses a certificate that does not fit the pin, so only an address that is down can have one."""
        trusted_then, due = self._last.get(endpoint, (None, 0.0))
        if trusted != trusted_then or time.monotonic() >= due or str(endpoint) in self._failing():
            self._last[endpoint] = trusted, time.monotonic() + _IDLE_SECONDS * len(self._checks)
            self._check(endpoint, trusted)

    def _check(self, endpoint: Endpoint, trusted: Credentials) -> None:
        context = credentials.client_context(trusted.ca, trusted.client)
        try:
            with (
                socket.create_connection((endpoint.host, endpoint.port), _CONNECT_SECONDS) as plain,
                context.wrap_socket(plain, server_hostname=endpoint.host) as connection,
            ):
                verdict = _pin(connection.getpeercert() or {}, context)
        except ssl.SSLCertVerificationError as error:
            verdict = error.verify_message.rstrip(".")
        except OSError:
            return
        if verdict != self._verdicts.get(str(endpoint)):
            self._verdicts[str(endpoint)] = verdict
            self._wake()


def _pin(certificate: Mapping[str, Any], context: ssl.SSLContext) -> Pin | str:
    names = [value for kind, value in certificate.get("subjectAltName", ()) if kind == "DNS"]
    names += [value for part in certificate["subject"] for key, value in part if key == "commonName"]
    if name := next(filter(_PLAIN_NAME.fullmatch, names), None):
        return Pin(name=name)
    authorities = zip(context.get_ca_certs(), context.get_ca_certs(binary_form=True), strict=True)
    issuers = [ssl.DER_cert_to_PEM_cert(der) for each, der in authorities if each["subject"] == certificate["issuer"]]
    return Pin(ca="".join(issuers)) if issuers else "it has no host name, and an intermediate CA issued it"
