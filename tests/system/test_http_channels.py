"""HTTP channels: headers, signatures, TLS and streaming."""

import hashlib
import hmac
import os
import socket
import time

import pytest

from lab.backends import Echo
from lab.pki import Authority
from lab.system import wait_until
from lab.upstream import Upstream
from tests.system.support import echoes, read_exactly, wait_reaches, who


def http_channel(site, backend, **keys):
    address = backend if isinstance(backend, str) else f"{backend.address}:{backend.port}"
    site.set_channels(web={"protocol": "http", "port": 8082, "backends": [address], "networks": ["*"], **keys})


@pytest.fixture
def backend(site):
    return Upstream(site.lab, secret=None)


def test_headers_name_the_caller_and_replace_the_guests(site, backend):
    port = site.boot()
    awkward = '100% "sure"  it\'s #1 ${HOME} %[src] \\x41 a;b'
    (site.secrets / "token").write_bytes(b"\xef\xbb\xbf" + awkward.encode() + b"\r\n")
    headers = {
        "X-Scope-OrgID": "{project_id}",
        "X-Who": "{instance_id}/{network_id}/{port_id}/{guest_address}",
        "Authorization": "Bearer {secret:token}",
        "X-Text": awkward.replace("{", "{{").replace("}", "}}"),
    }
    http_channel(site, backend, headers=headers)
    forged = ["X-Scope-OrgID", "x_scope_orgid", "X-Instance-ID", "X-Instance-ID-Signature", "X-Tenant-ID"]
    forged += ["X-Metadata-Provider", "X-Forwarded-For", "X-Doorstep-Identity", "X_Doorstep_Signature"]
    sent = {**dict.fromkeys(forged, "forged"), "Connection": "X-Scope-OrgID", "Upgrade": "h2c", "X-Own": "kept"}
    assert port.guest.request("/push", headers=sent, port=8082).status == 200
    assert {name.lower(): value for name, value in backend.received[-1].headers} == {
        "host": "169.254.169.254:8082",
        "accept-encoding": "identity",
        "x-own": "kept",
        "x-forwarded-for": port.addresses[0],
        "x-scope-orgid": port.project_id,
        "x-who": f"{port.instance_id}/{port.network.id}/{port.id}/{port.addresses[0]}",
        "authorization": f"Bearer {awkward}",
        "x-text": awkward,
    }
    assert "sure" not in site.logs() + site.doorstep.command("status", "--json").stdout


def test_the_largest_headers_of_guest_and_operator_pass_together(site, backend):
    headers = {f"X-{number}": "o" * 1024 for number in range(15)}
    http_channel(site, backend, headers=headers)
    assert site.boot().guest.request("/x", headers={"Cookie": "g" * 17000}, port=8082).status == 200
    assert dict(backend.received[-1].headers).items() >= {"cookie": "g" * 17000, "x-14": "o" * 1024}.items()


def test_the_identity_is_signed_with_the_channels_key_which_can_rotate(site, backend):
    port = site.boot()

    def is_signed_with(key):
        port.guest.request("/x", port=8082, family=6)
        [identity], [signature] = (backend.received[-1].header(f"X-Doorstep-{n}") for n in ("Identity", "Signature"))
        claims = dict(pair.split("=") for pair in identity.split(";"))
        assert abs(int(claims.pop("time")) - time.time()) < 60
        assert claims.pop("guest_address").startswith("fe80::f816:3eff:")
        ids = {"instance_id": port.instance_id, "project_id": port.project_id, "network_id": port.network.id}
        assert claims == {"v": "1", "channel": "web", "port_id": port.id, **ids}
        return signature == hmac.new(key, identity.encode(), "sha256").hexdigest()

    (site.secrets / "key").write_text("first key\n")
    http_channel(site, backend, signing_key="key")
    assert is_signed_with(b"first key")
    (site.secrets / "key").write_text("second key\n")
    wait_until(lambda: is_signed_with(b"second key"), "the new key")
    (site.secrets / "key").unlink()
    wait_until(lambda: "credentials_refused" in site.troubles(), "the reason")
    assert is_signed_with(b"second key")


def test_tls_to_the_backend_is_verified_and_shows_a_client_certificate(site):
    port, authority = site.boot(), Authority(site.lab)
    backend = Upstream(site.lab, authority.server_context("intake.test", clients=authority), secret=None)
    (site.secrets / "ca").write_bytes(authority.file.read_bytes())
    (site.secrets / "other-ca").write_bytes(Authority(site.lab).file.read_bytes())
    (site.secrets / "client").write_bytes(b"".join(path.read_bytes() for path in authority.issue("host.test")))
    good = {"tls": True, "tls_ca": "ca", "tls_client_cert": "client", "tls_server_name": "intake.test"}
    without_certificate = {key: value for key, value in good.items() if key != "tls_client_cert"}
    for bad in ({**good, "tls_ca": "other-ca"}, {**good, "tls_server_name": "other.test"}, without_certificate):
        http_channel(site, backend, **good)
        port.guest.wait_served("/x", port=8082, timeout=10)
        http_channel(site, backend, **bad)
        backend.received.clear()
        answer = port.guest.answer_or_none("/x", 30, port=8082)
        assert (answer is None or answer.status in (502, 503), backend.received) == (True, [])


def test_large_uploads_and_downloads_pass_through_nginx(site):
    lab, port = site.lab, site.boot()
    folder, number = lab.folder(lab.unique("nginx")), lab.free_port()
    temporary = " ".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        f"daemon off; user root; pid {folder}/pid; events {{}} http {{ access_log off; {temporary}"
        f" server {{ listen {lab.address}:{number}; root {folder}; dav_methods PUT; client_max_body_size 0;"
        " location /health { return 204; } } }"
    )
    nginx = lab.daemon("nginx", "nginx", "-e", "stderr", "-c", folder / "nginx.conf")
    nginx.wait_until(lambda: lab.is_listening(number), "nginx")
    http_channel(site, f"{lab.address}:{number}", health_check_path="/health")
    content = os.urandom(2**20) * 40
    assert port.guest.request("/blob", "PUT", content, port=8082, timeout=60).status == 201
    fetched = port.guest.request("/blob", port=8082, family=6, timeout=60).body
    assert hashlib.sha256(fetched).digest() == hashlib.sha256(content).digest()


def test_a_response_streams_and_a_websocket_stays_open_until_revoked(site):
    port = site.boot()
    with socket.create_server((site.lab.address, 0)) as server:
        server.settimeout(20)
        address = f"{site.lab.address}:{server.getsockname()[1]}"
        http_channel(site, address)

        def exchange(request, response):
            guest = port.guest.connect(8082)
            guest.sendall(request)
            while True:
                accepted = server.accept()[0]
                # A health check sends nothing.
                if received := receive(accepted):
                    accepted.sendall(response)
                    return guest, accepted, received

        first_chunk = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n"
        guest, accepted, _ = exchange(b"GET /events HTTP/1.1\r\nHost: x\r\n\r\n", first_chunk)
        assert read_exactly(guest, len(first_chunk)).endswith(b"first\r\n")
        upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
        guest, accepted, received = exchange(
            b"GET /ws HTTP/1.1\r\nHost: x\r\n" + upgrade + b"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n",
            b"HTTP/1.1 101 Switching Protocols\r\n" + upgrade + b"Sec-WebSocket-Accept: x\r\n\r\n",
        )
        assert b"upgrade: websocket" in received.lower()
        assert guest.recv(1000).startswith(b"HTTP/1.1 101")
        guest.sendall(b"frame")
        assert accepted.recv(100) == b"frame"
        accepted.sendall(b"back")
        assert guest.recv(100) == b"back"
        http_channel(site, address, networks=[])
        wait_until(lambda: not echoes(guest), "the cut")
        assert receive(accepted) in (b"", b"ping")


def receive(connection):
    try:
        return connection.recv(4096)
    except ConnectionResetError:
        return b""


def test_a_backend_is_not_told_an_instance_that_only_the_tenant_has_named(site, backend):
    port = site.boot(vouched=False)
    (site.secrets / "key").write_text("a key")
    web = {"protocol": "http", "port": 8082, "backends": [f"{backend.address}:{backend.port}"], "networks": ["*"]}
    raw = {"port": 53, "backends": [Echo(site.lab)], "networks": ["*"], "proxy_protocol": True}
    web |= {"signing_key": "key", "headers": {"X-Who": "<{instance_id}>"}}
    site.set_channels(web=web, tcp={**raw, "protocol": "tcp"}, udp={**raw, "protocol": "udp"})
    assert port.guest.request("/push", port=8082).status == 200
    received = backend.received[-1]
    assert received.header("X-Who") == ["<>"]
    assert f";instance_id=;project_id={port.project_id};" in received.header("X-Doorstep-Identity")[0]
    wait_reaches(port.guest, 53, kind=socket.SOCK_DGRAM)
    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        with port.guest.connect(53, kind=kind) as connection:
            connection.send(b"x")
            header = connection.recv(1000)
        assert f",{port.project_id},{port.id}".encode() in header and port.instance_id.encode() not in header
    assert who(port.guest) == port.instance_id
