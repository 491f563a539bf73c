"""Three hosts, of which one is at fault: the playbook must change no more than it safely can."""

from lab.deploy.host import STOCK_FILE
from lab.deploy.inspection import expect_no_trace
from lab.deploy.site import expect, server_of
from lab.upstream import Upstream

_FAULT = "/etc/systemd/system/doorstep-agent.service.d"


def main(site, _short):
    hosts = site.add_hosts(3, Upstream(site.lab))
    # Each guest has a network of its own, since the lab's hosts have no tunnels.
    ports = [site.cloud.boot(site.cloud.network("10.0.0.0/24"), host) for host in hosts]
    variables = {"doorstep_packages": site.artifacts.files("debs/this/*.deb"), "doorstep_batches": 1}
    for port in ports:
        site.poll(port)

    def expect_servers(*names):
        expect([server_of(port) for port in ports], list(names), "who serves")

    with site.step("The last host fails its rehearsal, so none is taken over"):
        hosts[2].run("sed", "-i", "s/^metadata_proxy_shared_secret = /&wrong/", STOCK_FILE)
        counts = site.play("deploy", hosts, fails=True, **variables)
        expect([counts[host.name]["failed"] for host in hosts], [0, 0, 1], "hosts that failed")
        expect("wrong_secret" in site.last_play, True, "the cause is named")
        expect_servers("stock", "stock", "stock")
        hosts[2].run("sed", "-i", "s/ = wrong/ = /", STOCK_FILE)
    with site.step("The second host's HAProxy is broken, so the run stops there", interrupts=ports[:1]):
        hide = "[Service]\\nBindReadOnlyPaths=/usr/bin/false:/usr/sbin/haproxy\\n"
        hosts[1].shell(f"mkdir {_FAULT}; printf '{hide}' >{_FAULT}/fault.conf; systemctl daemon-reload")
        counts = site.play("deploy", hosts, fails=True, **variables, doorstep_wait=45)
        expect([counts[host.name]["failed"] for host in hosts], [0, 1, 0], "hosts that failed")
        expect_servers("doorstep", "stock", "stock")
    with site.step("It is mended, and the run goes on", interrupts=ports):
        hosts[1].shell(f"rm -r {_FAULT}; systemctl daemon-reload")
        site.play("deploy", hosts, **variables)
        expect_servers("doorstep", "doorstep", "doorstep")
    with site.step("Roll back and purge all three", interrupts=ports):
        site.play("rollback", hosts, **variables, doorstep_purge=True)
        expect_servers("stock", "stock", "stock")
        for host in hosts:
            expect_no_trace(host)
