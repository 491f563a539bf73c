"""The ways into a guest: `doorstep connect`, and inbound channels."""

import contextlib
import gzip
import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import succession
from lab.agent import COMMAND
from lab.churn import killed_agent, wait_out_handover
from lab.guest import ask_once
from lab.inbound import Listener
from lab.openstack.venvs import CHECKOUT
from lab.pki import Authority
from lab.system import inside, wait_until
from tests.system.support import echoes, only_ovn, only_ovs, who

CALLER = "prometheus.example.org"
NODE = {"name": "node", "protocol": "tcp", "port": 9100, "direction": "in", "callers": [CALLER]}


@pytest.fixture(scope="module")
def listener(shared_site):
    listener = Listener(shared_site.doorstep)
    shared_site.cloud.publish_channels({"node": NODE})
    return listener


def boot(site, project_id="red", owner=None, is_open=True):
    network = site.cloud.network(project_id=owner or project_id, api_channels=("node",) * is_open)
    return site.boot(network, project_id=project_id)


def serve(port, handle, number=9100):
    """Run `handle` on each connection to this port of the guest."""
    with inside(port.guest.namespace):
        server = socket.create_server(("", number), family=socket.AF_INET6, dualstack_ipv6=True)
    port.guest.host.lab.on_close(server.close)

    def one(connection):
        with connection, contextlib.suppress(OSError):
            handle(connection)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=one, args=(server.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def echo(connection):
    while data := connection.recv(100):
        connection.sendall(data)


def connect(site, *words, **options):
    return site.host.run(COMMAND, "connect", "--config-file", site.doorstep.config_file, *words, check=False, **options)


@pytest.mark.core
def test_root_connects_in_both_families_with_a_half_close_and_is_logged(site, listener):
    port, _twin = boot(site, is_open=False), boot(site)
    serve(
        port,
        lambda each: each.sendall(b"%d from %b" % (len(each.makefile("rb").read()), each.getpeername()[0].encode())),
        22,
    )
    port.guest.wait_for_ipv6()
    said = [connect(site, *words, port.instance_id, 22, input="x" * 300_000).stdout for words in ((), ("-6",))]
    assert said == ["300000 from ::ffff:169.254.169.254", "300000 from fe80::a9fe:a9fe"]
    assert listener.log.read_text().count(f"port={port.id} direction=in to=22 caller=") == 2
    for words, cause in (
        ((port.id, 23), "nothing listens"),
        ((port.addresses[0], 22), "several VMs'"),
        (("x", 22), "no port"),
    ):
        assert cause in connect(site, *words, input="").stderr


@only_ovn
def test_a_security_groups_drop_is_named(site, listener):
    port = boot(site)
    rule = f"neutron-{port.network.id}", "to-lport", 1001, f'outport == "{port.id}" && tcp.dst == 9100', "drop"
    site.cloud.ovn.nbctl("--wait=hv", "acl-add", *rule)
    assert "add an ingress rule" in connect(site, port.id, 9100, input="").stderr
    assert "Broken at security group" in site.doorstep.command("trace", port.id, "--channel", "node").stdout
    assert listener.get(CALLER, f"/channels/node/ports/{port.id}/metrics").status == 504


@pytest.mark.core
def test_only_a_named_caller_reaches_only_that_port_of_a_vm_whose_owner_agreed(site, listener):
    port, closed, visitor = boot(site), boot(site, is_open=False), boot(site, owner="another")
    sibling = site.boot(closed.network, project_id="red", instance_id=port.instance_id)
    for each in (port, closed, visitor, sibling):
        serve(each, echo)
    serve(port, echo, 22)
    refused = (
        ("other.example.org", port.id, 9100),
        (CALLER, port.id, 22),
        *((CALLER, each.id, 9100) for each in (closed, visitor, sibling)),
    )
    for attempt in refused:
        status, connection = listener.stream(*attempt)
        assert (status, connection.close()) == (403, None)
    for client in (listener.client(None), listener.client("stranger.example.org", Authority(site.lab))):
        with pytest.raises(OSError), contextlib.closing(client):
            client.request("GET", "/channels/node/targets")
            client.getresponse()
    [listed] = json.loads(port.guest.request("/doorstep/v1/channels").body)["channels"]
    assert (listed["direction"], listed["port"], listed["callers"]) == ("in", 9100, [CALLER])
    status, connection = listener.stream(CALLER, port.id, 9100)
    with connection:
        assert (status, echoes(connection)) == (200, True)
        assert f"port={port.id} direction=in to=9100 caller={CALLER}@" in listener.log.read_text()
        site.cloud.destroy(closed)
        site.boot()
        assert echoes(connection)
        port.network.api_channels = ()
        site.cloud.save_network(port.network)
        wait_until(lambda: not echoes(connection), "the stream to be cut")


@only_ovs
def test_a_bad_answer_harms_no_other_scrape(site, listener):
    def endless(connection):
        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
        while True:
            connection.sendall(bytes(65536))

    def answers(data):
        return lambda connection: (asked.append(connection.recv(4096)), connection.sendall(data))

    def scrape(name, query=""):
        try:
            answer = listener.get(
                CALLER, f"/channels/node/ports/{ports[name].id}/metrics{query}", {"Authorization": "x"}
            )
        except (http.client.HTTPException, OSError):
            return "broken off"
        return answer.status, answer.text[:4], answer.headers["Location"]

    asked, released = [], threading.Event()
    ways = {
        "good": answers(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nfineHTTP/1.1 200 OK\r\n\r\n"),
        "redirect": answers(b"HTTP/1.1 302 Found\r\nLocation: http://elsewhere/\r\n\r\n"),
        "malformed": answers(b"HTTP/1.1 200 OK\r\nContent-Type: a\nb: c\r\n\r\n"),
        "long head": answers(b"HTTP/1.1 200 OK\r\nA: " + b"a" * 100_000),
        "short": answers(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"),
        "endless": endless,
        "slow": lambda _: released.wait(60),
    }
    ports = {name: boot(site) for name in ways}
    for name, handle in ways.items():
        serve(ports[name], handle)
    with ThreadPoolExecutor(2) as pool:
        slow, too_long = pool.submit(scrape, "slow"), pool.submit(scrape, "endless")
        assert scrape("good", f"?a=b&doorstep_instance={ports['good'].instance_id}") == (200, "fine", None)
        assert asked[0].startswith(b"GET /metrics?a=b HTTP/1.0\r\n") and b"uthorization" not in asked[0]
        assert scrape("good", "?doorstep_instance=another")[0] == 403
        assert [scrape(name)[0] for name in ("malformed", "long head")] == [502, 502]
        assert (scrape("redirect"), scrape("short")) == ((302, "", None), "broken off")
        assert (who(ports["slow"].guest), slow.done()) == (ports["slow"].instance_id, False)
        released.set()
        assert (slow.result()[0], too_long.result()) == (502, "broken off")


def test_a_caller_never_reaches_a_successor(site, listener):
    old, heard = succession.numbered_guest(site), []
    old.network.api_channels = ("node",)
    site.cloud.save_network(old.network)
    serve(old, lambda connection: heard.append(connection.recv(100)))
    wait_until(lambda: old.id in listener.get(CALLER, "/channels/node/targets").text, "the target")
    with contextlib.closing(listener.client(CALLER)) as client:
        with killed_agent(site):
            new, left_at = succession.same_place(site, old)
            wait_out_handover(left_at)
            client.request("GET", f"/channels/node/ports/{old.id}/metrics")
            assert "no lease" in connect(site, old.id, 9100, input="").stderr
        assert (client.getresponse().status, heard) == (403, [])
    site.cloud.destroy(new)


def test_prometheus_scrapes_two_projects_with_the_same_addresses_and_not_a_third(site, listener):
    lab, ports = site.lab, [boot(site, "one"), boot(site, "two"), boot(site, "three", is_open=False)]
    assert len({each.addresses[0] for each in ports}) == 1
    for port in ports:
        (folder := lab.folder(port.project_id)).joinpath("own.prom").write_text(f'own{{id="{port.instance_id}"}} 1\n')
        words = "--collector.disable-defaults", "--collector.textfile", f"--collector.textfile.directory={folder}"
        lab.daemon(f"exporter-{port.id}", "prometheus-node-exporter", *words, namespace=port.guest.namespace)
    # This answer is small on the wire, and only Prometheus sees what it unpacks to.
    bomb, packed = (
        boot(site, "four"),
        b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(b"\n" * 2**25),
    )
    serve(bomb, lambda connection: (connection.recv(4096), connection.sendall(packed)))
    recipe = (CHECKOUT / "docs/inbound.md").read_text().partition("```yaml\n")[2].partition("```")[0]
    places = {
        "/etc/pki/prometheus.pem": listener.certificate(CALLER),
        "/etc/pki/ca.pem": listener.authority.file,
        "hv1.example.org": listener.name,
    }
    for written, own in places.items():
        recipe = recipe.replace(written, str(own))
    (config := lab.folder("prometheus") / "config.yml").write_text("global: {scrape_interval: 1s}\n" + recipe)
    number = lab.free_port()
    words = (
        f"--config.file={config}",
        f"--storage.tsdb.path={config.parent}/data",
        f"--web.listen-address={lab.address}:{number}",
    )
    prometheus = lab.daemon("prometheus", "prometheus", *words)

    def ask(path):
        return ask_once(http.client.HTTPConnection(lab.address, number), "GET", path)

    def scraped():
        if not lab.is_listening(number):
            return None
        answer = ask("/api/v1/query?query=own")
        series = [each["metric"] for each in json.loads(answer.body)["data"]["result"]] if answer.status == 200 else []
        return len(series) >= 2 and {
            (each["id"], each["instance"], each["project"], each["network"]) for each in series
        }

    found = prometheus.wait_until(scraped, "two guests' metrics", 90)
    prometheus.wait_until(lambda: "body size limit exceeded" in ask("/api/v1/targets").text, "the refusal", 60)
    prometheus.stop()
    assert found == {(each.instance_id, each.instance_id, each.project_id, each.network.id) for each in ports[:2]}
