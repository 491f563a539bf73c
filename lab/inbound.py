"""A host's listener for inbound channels, with a CA for it and its callers."""

import http.client
import socket
import ssl
from pathlib import Path

from lab.guest import ask_once
from lab.issuer import give_name
from lab.pki import Authority
from lab.system import wait_until

PORT = 9471


class Listener:
    def __init__(self, doorstep, authority=None):
        host = doorstep.host
        self.authority, self.name = authority or Authority(host.lab), host.name
        give_name(self.name, host.address)
        self.log = host.lab.directory / f"{host.name}-access.log"
        options = {
            "listen": f"{host.address}:{PORT}",
            "certificate": self.certificate(self.name),
            "callers_ca": self.authority.file,
        }
        doorstep.configure({"inbound": options}, access_log=self.log)

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex((host.address, PORT)) == 0

        wait_until(listens, "the listener", 60)

    def certificate(self, name, authority=None):
        path = self.authority.directory / f"{name}-whole.pem"
        if authority or not path.exists():
            path.write_bytes(b"".join(map(Path.read_bytes, (authority or self.authority).issue(name))))
        return path

    def client(self, caller, authority=None):
        context = ssl.create_default_context(cafile=self.authority.file)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if caller:
            context.load_cert_chain(self.certificate(caller, authority))
        return http.client.HTTPSConnection(self.name, PORT, timeout=30, context=context)

    def get(self, caller, path, headers=None):
        return ask_once(self.client(caller), "GET", path, headers=headers)

    def stream(self, caller, port_id, number):
        """Return the status, and the connection."""
        (client := self.client(caller)).connect()
        client.sock.sendall(f"CONNECT {port_id}:{number} HTTP/1.1\r\n\r\n".encode())
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := client.sock.recv(1)):
            head += byte
        return int(head[9:12]), client.sock
