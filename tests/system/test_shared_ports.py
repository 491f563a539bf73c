"""Channels that share a port: by name, and by tenant. Also ranges of ports, and `allow`."""

import contextlib
import json
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.backends import Echo
from lab.guards import USER_DATA, refuser
from lab.guest import METADATA
from lab.pki import Authority
from lab.services import clients, servers
from lab.services.recipes import recipes
from lab.system import wait_until
from lab.traffic import META_DATA
from lab.upstream import Upstream
from tests.system.support import echoes, only_ovs, reaches, who

ALL = {"networks": ["*"]}
BOTO = """
import boto3, sys
account = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
store = boto3.client("s3", "us-east-1", endpoint_url="https://s3.example.org", verify=sys.argv[1], **account)
store.create_bucket(Bucket="backups")
store.put_object(Bucket="backups", Key="one", Body=bytes(2_000_000))
print(len(store.get_object(Bucket="backups", Key="one")["Body"].read()))
"""


def says(lab, word, tls=None):
    server = Upstream(lab, tls)
    server.script = lambda _: (200, {}, word.encode())
    return server


def ask(client, host, path="/page"):
    client.request("GET", path, headers={"Host": host})
    answer = client.getresponse()
    return (answer.read().decode(), answer.status)[answer.status != 200]


def status_of(guest, line, port):
    with guest.connect(port) as connection:
        connection.sendall(f"{line} HTTP/1.1\r\nHost: {METADATA[4]}\r\nContent-Length: 0\r\n\r\n".encode())
        return int(connection.recv(12)[9:])


@pytest.mark.core
def test_each_request_goes_by_its_host_and_port_80_keeps_metadata(site):
    port, stranger = site.boot(policy={"user_data": "boot", "boot_seconds": 1}), site.boot()
    own, one, many = {"protocol": "http", "networks": [port.network.id]}, says(site.lab, "one"), says(site.lab, "many")
    site.doorstep.configure({"metadata_policy": {"aliases": "meta.a.example"}})
    channels = {f"one{n}": own | {"port": n, "names": ["One.A.Example."], "backends": [one]} for n in (80, 81)}
    site.set_channels(
        **channels, **{f"many{n}": own | {"port": n, "names": ["*.a.example"], "backends": [many]} for n in (80, 81)}
    )
    hosts = "one.a.example", "two.a.example:80", "ONE.a.example.", "a.example", "x.y.a.example", "one.a.example/x"
    with contextlib.closing(port.guest.http(81)) as client:
        assert [ask(client, each) for each in hosts[:4]] == ["one", "many", "one", 421]
    wait_until(
        lambda: port.instance_id in port.guest.request("/page", headers={"Host": "meta.a.example"}).text, "the alias"
    )
    with contextlib.closing(port.guest.http()) as client:
        assert [ask(client, each) for each in hosts[:3]] == ["one", "many", "one"]
        assert all(port.instance_id in ask(client, each, META_DATA) for each in (METADATA[4], *hosts[3:5]))
        assert ask(client, hosts[0], USER_DATA) == "one"
    wait_until(
        lambda: refuser(port.guest.request(USER_DATA, headers={"Host": "a.example"})) == "user_data", "the guard"
    )
    assert stranger.instance_id in stranger.guest.request("/page", headers={"Host": hosts[0]}).text
    assert not [
        name for each in one.received for name, _ in each.headers if name.lower().startswith(("x-instance", "x-tenant"))
    ]
    listed = json.loads(port.guest.request("/doorstep/v1/channels").body)["channels"]
    assert [each["names"] for each in listed] == [["*.a.example"]] * 2 + [["one.a.example"]] * 2
    assert "channel many8" in site.doorstep.command("trace", port.id, "--channel", "two.a.example", check=True).stdout


def test_each_tenant_has_its_own_backend_on_one_port_and_a_vm_has_those_of_all_its_nics(site):
    red, blue, green = site.boot(), site.boot(), site.boot()
    second = site.boot(blue.network, instance_id=red.instance_id)
    foreign = site.boot(green.network, instance_id=red.instance_id, project_id="another")
    web, channels = says(site.lab, "web"), {}
    for name, port in (("red", red), ("blue", blue)):
        for kind in ("tcp", "udp"):
            channels[f"{name}-{kind}"] = {
                "protocol": kind,
                "port": 7,
                "backends": [Echo(site.lab, name[0].encode())],
                "networks": [port.network.id],
            }
    channels["green"] = {"protocol": "http", "port": 7, "backends": [web], "networks": [green.network.id]}
    channels["green-only"] = channels["green"] | {"port": 9}
    channels["blue-only"] = channels["blue-tcp"] | {"port": 8}
    site.set_channels(**channels)

    def first_byte(guest, number, kind=socket.SOCK_STREAM):
        with guest.connect(number, kind=kind) as connection:
            connection.send(b"?")
            return connection.recv(1)

    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        assert [first_byte(each.guest, 7, kind) for each in (red, blue, second)] == [b"r", b"b", b"b"]
    with contextlib.closing(green.guest.http(7)) as client:
        assert [ask(client, "any") for _ in range(3)] == ["web"] * 3
    assert (reaches(red.guest, 9), reaches(foreign.guest, 8)) == (False, False)
    with red.guest.connect(8) as borrowed, red.guest.connect(7) as kept:
        assert borrowed.recv(1) + kept.recv(1) == b"br"
        reloads = site.haproxy_reloads()
        site.cloud.destroy(second)
        wait_until(lambda: not echoes(borrowed), "the other NIC's channel to be cut")
        assert (echoes(kept), site.haproxy_reloads()) == (True, reloads)


@only_ovs
def test_tls_goes_whole_by_its_name_and_closing_one_name_cuts_no_other(site):
    authority, port, plain = Authority(site.lab), site.boot(), site.boot()
    keys = {"protocol": "tcp", "port": 443, "networks": [port.network.id]}
    channels = {
        name: keys
        | {
            "names": [f"{name}.example"],
            "backends": [says(site.lab, name, authority.server_context(f"{name}.example"))],
        }
        for name in ("one", "two")
    }
    channels["plain"] = keys | {"backends": [Echo(site.lab, b"first word")], "networks": [plain.network.id]}
    site.set_channels(**channels)
    context = ssl.create_default_context(cafile=authority.file)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT

    def connect(name):
        client = port.guest.http(443)
        client.sock = context.wrap_socket(client.sock, server_hostname=name)
        return contextlib.closing(client)

    with plain.guest.connect(443, timeout=5) as connection:
        assert connection.recv(100) == b"first word"
    with pytest.raises(OSError):
        connect("three.example")
    with connect("one.example") as one, connect("TWO.example") as two:
        assert (ask(one, "x"), ask(two, "x")) == ("one", "two")
        site.set_channels(**channels | {"one": channels["one"] | {"networks": []}})
        with pytest.raises(OSError):
            ask(one, "x")
        assert ask(two, "x") == "two"


@only_ovs
def test_the_recipes_for_a_push_and_a_callback_let_only_their_own_requests_through(site):
    port, backend = site.boot(project_id="red"), says(site.lab, "ok")
    channels = recipes(metrics=[backend], inspection=[backend])
    site.set_channels(**{name: keys | ALL for name, keys in channels.items()})
    job = "/metrics/job/red"
    allowed = f"POST {job}", f"PUT {job}/instance/web-1:9100", f"POST {job}/?x=/../", f"POST http://{METADATA[4]}{job}"
    assert {status_of(port.guest, each, 9091) for each in allowed} == {200}
    ends = (
        "dish",
        "/../blue",
        "/%2e%2e/blue",
        "/..%2fblue",
        "/%252e%252e/blue",
        "/..;/blue",
        "//x",
        "/.",
        "/..\\blue",
        "/.%20/x",
    )
    refused = "GET /metrics", f"GET {job}", f"DELETE {job}", "POST /metrics/job/blue", f"POST /x/..{job}", "OPTIONS *"
    assert {status_of(port.guest, each, 9091) for each in (*refused, *(f"POST {job}{end}" for end in ends))} == {403}
    port.guest.request(job, "POST", headers={"X-HTTP-Method-Override": "GET", "X_Original_URL": "/metrics"}, port=9091)
    assert len(backend.received) == 5 and not [name for name, _ in backend.received[-1].headers if "ri" in name.lower()]
    assert [status_of(port.guest, each, 6385) for each in ("POST /v1/continue_inspection", "GET /v1/nodes")] == [
        200,
        403,
    ]


@only_ovs
def test_a_range_carries_a_protocol_that_names_its_second_port(site):
    guest, root, datagrams = site.boot().guest, site.lab.folder("ftp"), [Echo(site.lab, each) for each in (b"0", b"1")]
    (root / "file").write_text("by the second port")
    ftp = servers.ftp(site.lab, root).wait()
    site.set_channels(
        ftp={"protocol": "tcp", "port": ftp.port, "last_port": ftp.port + 2, "backends": [ftp], **ALL},
        **{
            kind: {"protocol": kind, "port": 30000, "last_port": 30001, "backends": datagrams[:1], **ALL}
            for kind in ("tcp", "udp")
        },
    )
    assert (
        guest.run("curl", "-sS", "--noproxy", "*", f"ftp://{METADATA[4]}:{ftp.port}/file").stdout
        == "by the second port"
    )
    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        with guest.connect(30001, kind=kind) as connection:
            connection.send(b"?")
            assert connection.recv(1) == b"1"
    assert site.doorstep.command("status").stdout.count(f"{datagrams[0]} up") == 2


@only_ovs
def test_two_projects_mount_nfs_on_one_port_and_each_sees_only_its_own(site):
    shares = {name: servers.nfs(site.lab) for name in ("red", "blue")}
    channels = recipes(**{f"nfs_{name}": [each.wait()] for name, each in shares.items()})
    site.set_channels(**channels)
    for name, server in shares.items():
        (server.folder / f"share/of-{name}").touch()
        guest = site.boot(project_id=channels[f"nfs-{name}"]["projects"][0]).guest
        listing = guest.run("nfs-ls", f"nfs://{METADATA[4]}/share?version=4").stdout
        assert [line.split()[-1] for line in listing.splitlines()] == [f"of-{name}"]


@only_ovs
def test_unmodified_clients_reach_services_by_their_usual_names_all_at_once(site):
    lab, port, authority = site.lab, site.boot(), Authority(site.lab)
    root, ca = servers.fill_mirror(lab.folder("mirror")), authority.file
    pairs = {name: authority.issue(f"{name}.example.org") for name in ("mirror", "pypi", "s3", "registry")}
    backends = {
        "mirror_http": servers.apache(lab, [("mirror.example.org", root, None)]),
        "mirror": servers.apache(lab, [(f"{name}.example.org", root, pairs[name]) for name in ("mirror", "pypi")]),
        "objects": servers.s3(lab, pairs["s3"]),
        "registry": servers.registry(lab, pairs["registry"]),
    }
    site.set_channels(**recipes(resolver=[], **{name: [each.wait()] for name, each in backends.items()}))
    (trusted := lab.folder("trusted")).joinpath("ca.crt").write_bytes(ca.read_bytes())
    image, layer = "docker://registry.example.org/hello:1", servers.container_layer(lab.directory / "layer.tar")
    copy = f"skopeo --insecure-policy --tmpdir {lab.directory} copy"
    push_and_pull = f"{copy} --dest-cert-dir {trusted} tarball:{layer} {image}"
    push_and_pull += f" && {copy} --src-cert-dir {trusted} {image} dir:{trusted}/pulled"
    index = (
        "--cert",
        ca,
        "--index-url",
        "https://pypi.example.org/simple",
        "--no-cache-dir",
        "--disable-pip-version-check",
    )
    commands = [
        ("a package of the lab", clients.apt_words(lab.folder("apt"), "http://mirror.example.org/")),
        (
            "a package of the lab",
            clients.apt_words(lab.folder("apts"), "https://mirror.example.org/", f"-o Acquire::https::CaInfo={ca}"),
        ),
        (
            "Successfully installed",
            (sys.executable, "-m", "pip", "--isolated", "install", *index, "--target", lab.folder("pip"), "lab-hello"),
        ),
        ("2000000", (sys.executable, "-c", BOTO, ca)),
        ("Writing manifest", ("sh", "-c", push_and_pull)),
    ]
    with ThreadPoolExecutor(len(commands)) as pool:
        outputs = pool.map(lambda each: clients.with_resolver(port.guest, *each[1], timeout=300).stdout, commands)
        assert [expected in output for (expected, _), output in zip(commands, outputs, strict=True)] == [True] * 5
    assert who(port.guest) == port.instance_id
