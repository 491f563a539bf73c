"""Metrics, alert rules, the access log and readiness notification."""

import json
import re
import socket
from pathlib import Path

from lab.agent import SECRET
from lab.backends import Echo
from lab.deployment import Deployment
from lab.faults import OUTAGES
from lab.prometheus import Prometheus, scrape, value
from lab.system import inside, run, wait_until
from tests.system.support import only_ovs

HERE = Path(__file__).parent
ALERTS = HERE.parents[1] / "packaging/prometheus/alerts.yml"
DASHBOARD = HERE.parents[1] / "packaging/grafana/doorstep.json"
MANUAL = HERE.parents[1] / "docs/monitoring.md"


@only_ovs
def test_metrics_count_what_guests_do(site):
    backend, guest = Echo(site.lab), site.port.guest
    common = {"port": 1688, "backends": [str(backend)], "networks": ["*"]}
    site.set_channels(licence={"protocol": "tcp", **common}, time={"protocol": "udp", **common})
    before = scrape(site)
    assert [guest.request(path).status for path in ("/openstack", "/openstack", "/doorstep/v1/x")] == [200, 200, 404]
    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        with guest.connect(1688, kind=kind) as connection:
            connection.send(b"hello")
            assert connection.recv(10) == b"hello"
    site.cloud.destroy(site.boot())
    after = scrape(site)

    def growth(name, **labels):
        return value(after, name, **labels) - value(before, name, **labels)

    assert growth("doorstep_requests_total", channel="metadata", status="2xx") >= 2
    assert growth("doorstep_requests_total", channel="metadata", status="4xx") == 1
    assert growth("doorstep_connections_total", channel="licence") == 1
    assert growth("doorstep_udp_datagrams_total", channel="time", fate="to_guests") == 1
    assert growth("doorstep_port_ready_seconds_count") == 1
    assert growth("doorstep_reconcile_seconds_count") > 0
    assert value(after, "doorstep_backend_up", channel="licence") == value(before, "doorstep_healthy") == 1
    assert not any(each in after for each in (site.port.id, site.port.instance_id, site.port.network.id, SECRET))

    run("promtool", "check", "metrics", input=after)
    exported = set(re.findall(r"^# TYPE (\w+)", after, re.MULTILINE))
    alerted = {name.removesuffix("_bucket") for name in re.findall(r"doorstep_(?!issuer)\w+", ALERTS.read_text())}
    assert alerted <= exported == set(re.findall(r"^\| `(doorstep_\w+)`", MANUAL.read_text(), re.MULTILINE))
    site.set_channels()


@only_ovs
def test_metrics_show_nova_down(site):
    site.nova.stop()
    wait_until(lambda: value(scrape(site), "doorstep_backend_up", channel="metadata") == 0, "Nova to show as down")
    text = scrape(site)
    assert (value(text, "doorstep_healthy"), value(text, "doorstep_trouble", code="nova_down")) == (0, 1)
    site.nova.start()


@only_ovs
def test_the_access_log_names_the_guest_and_keeps_its_text_inert(site):
    port, log = site.port, site.lab.directory / "access.log"
    port.guest.request('/logged"path?token=hush')
    line = wait_until(lambda: next((x for x in log.read_text().splitlines() if "/logged" in x), None), "the line")
    assert f"instance={port.instance_id} project={port.project_id} port={port.id} address={port.addresses[0]}" in line
    assert "method=GET path=/logged#22path status=200" in line
    assert "hush" not in log.read_text()


@only_ovs
def test_every_query_of_the_dashboard_finds_data_in_prometheus(site):
    prometheus, backend = Prometheus(site.host, ALERTS), Echo(site.lab)
    backend.stop()
    common = {"port": 1688, "backends": [str(backend)], "networks": ["*"]}
    site.set_channels(licence={"protocol": "tcp", **common}, time={"protocol": "udp", **common})
    wait_until(lambda: prometheus.query("doorstep_healthy"), "a first scrape", 90)
    served, skipped = site.boot(), site.cloud.boot(site.port.network, instance_id="x", vouched=False)
    dashboard = json.loads(DASHBOARD.read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [re.fullmatch(r"label_values\((.*), \w+\)", dashboard["templating"]["list"][1]["query"])[1]]
    with OUTAGES["secret changed"][0](site):
        assert served.guest.request("/openstack").status == 403
        for query in (*queries, 'ALERTS{alertname=~".*Skipped"}', 'ALERTS{alertname=~".*NovaRefusing"}'):
            filled = query.replace("$host", ".*").replace("$__rate_interval", "1m")
            wait_until(lambda filled=filled: prometheus.query(filled), filled, 60)
    prometheus.daemon.stop()
    site.set_channels()
    for port in (served, skipped):
        site.cloud.destroy(port)


def test_throttling_is_counted(lab):
    site = Deployment(lab, "ovs", requests_per_second=2)
    guest = site.boot().guest
    for _ in range(4):
        guest.request("/openstack")
    assert value(scrape(site), "doorstep_throttled_requests_total", action="delayed") >= 1


def test_readiness_is_notified_though_the_metrics_port_is_taken(lab):
    site = Deployment(lab, "ovs", start=False)
    with inside(site.host.namespace):
        taken = socket.create_server(("127.0.0.1", 9469))
    with taken, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(lab.directory / "notify"))
        systemd.settimeout(60)
        site.doorstep.start(wait=False, env={"NOTIFY_SOCKET": systemd.getsockname(), "WATCHDOG_USEC": "300000000"})
        heard = []
        while "READY=1" not in heard:
            heard += systemd.recv(4096).decode().splitlines()
        assert {"WATCHDOG=1", "STATUS=ports served: 0"} <= set(heard)
        assert site.doorstep.command("status").returncode == 0
        wait_until(lambda: "WARNING no metrics until" in site.doorstep.agent.output(), "the warning")


def test_alert_rules_fire_when_they_should():
    run("promtool", "check", "rules", ALERTS)
    run("promtool", "test", "rules", HERE / "alert_cases.yml")
    assert re.findall(r"alert: (\w+)", ALERTS.read_text()) == re.findall(
        r"^\| `(Doorstep\w+)`", MANUAL.read_text(), re.M
    )
