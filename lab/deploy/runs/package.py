"""One host's whole life with the Debian package."""

from lab.deploy.host import STOCK
from lab.deploy.inspection import expect_no_trace, installed_version, pids
from lab.deploy.site import expect, server_of, wait_healthy
from lab.system import wait_until
from lab.upstream import Upstream

_OWN_SERVICES = "/etc/doorstep/doorstep.conf.d/95-services.conf"


def main(site, short):
    [host] = site.add_hosts(1, Upstream(site.lab))
    port = site.cloud.boot(site.cloud.network("10.0.0.0/24"), host)
    this, following = ({"doorstep_packages": site.artifacts.files(f"debs/{each}/*.deb")} for each in ("this", "next"))
    site.poll(port)

    if not short:
        with site.step("Check mode, on a host without Doorstep"):
            expect(site.play("deploy", [host], "--check", **this)[host.name]["changed"] > 0, True, "changes foretold")
            expect_no_trace(host)
    with site.step("Install the package beside the stock agent"):
        stock = host.shell(f"systemctl show --property=MainPID {STOCK}")
        host.run("apt-get", "install", "--yes", *this["doorstep_packages"])
        expect(host.shell(f"systemctl show --property=MainPID {STOCK}"), stock, "the stock agent's process")
        expect(host.shell("systemctl is-enabled doorstep-agent || true"), "disabled", "the unit")
        expect((server_of(port), pids(host, "agent")), ("stock", set()), "who serves")
    with site.step("Take over", interrupts=[port]):
        site.play("deploy", [host], **this)
    with site.step("Run the playbook again, and try to start the stock agent"):
        site.expect_no_change("deploy", [host], **this)
        if not short:
            site.expect_no_change("deploy", [host], "--check", **this)
        host.run("systemctl", "start", STOCK)
        expect((server_of(port), host.is_active(STOCK)), ("doorstep", False), "who serves")
    with site.step("Reboot", interrupts=[port]):
        host.reboot(port.guest)
        wait_healthy(host)
        expect((server_of(port), host.is_active(STOCK)), ("doorstep", False), "who serves")
    with site.step("Upgrade to the next commit"):
        old, responder = installed_version(host), pids(host, "responder")
        site.play("deploy", [host], **following)
        host.run("dpkg", "--compare-versions", old, "lt", wait_healthy(host)["version"])
        expect(pids(host, "responder") & responder, set(), "the old responder")
    _update_binaries(site, host)
    with site.step("Restart the agent eight times in a row"):
        host.shell("for _ in $(seq 8); do systemctl restart doorstep-agent; done")
        wait_healthy(host)
    _split_into_services(site, host)
    if not short:
        _use_the_extras(site, host)
    with site.step("Roll back", interrupts=[port]):
        site.play("rollback", [host])
        expect((server_of(port), host.shell(f"systemctl is-enabled {STOCK}")), ("stock", "enabled"), "who serves")
    with site.step("Purge"):
        site.play("rollback", [host], doorstep_purge=True)
        expect_no_trace(host)
        if not short:
            site.expect_no_change("rollback", [host], doorstep_purge=True)


def _update_binaries(site, host):
    with site.step("Update HAProxy and Python, and restart the agent"):
        # A running agent would notice by itself, at some moment.
        host.run("systemctl", "stop", "doorstep-agent")
        # This is how dpkg replaces a file.
        host.shell("for f in /usr/sbin/haproxy $(realpath /usr/bin/python3); do cp -p $f $f.new; mv $f.new $f; done")

        def outdated():
            running = pids(host, "haproxy") | pids(host, "responder")
            return host.shell(f"readlink {' '.join(f'/proc/{pid}/exe' for pid in running)} || true").count("(deleted)")

        expect(outdated() >= 3, True, "the master, the worker and the responder run replaced files")
        host.run("systemctl", "start", "doorstep-agent")
        wait_until(lambda: not outdated(), "HAProxy and the responder to run the new files", 120, interval=0.5)
        wait_healthy(host)


def _split_into_services(site, host):
    units = "doorstep-proxy", "doorstep-responder"
    with site.step("Move to three units, and restart each"):
        host.shell(f"printf '[doorstep]\\nmanage_services = false\\n' >{_OWN_SERVICES}")
        host.run("systemctl", "restart", "doorstep-agent")
        for action in ("start", "restart"):
            for unit, program in zip(units, ("haproxy", "responder"), strict=True):
                host.run("systemctl", action, unit)
                main = host.shell(f"systemctl show --value --property=MainPID {unit}")
                wait_until(lambda main=main, program=program: main in pids(host, program), f"{unit} to serve", 120, 0.3)
                wait_healthy(host)
                expect(host.shell(f"systemctl show --value --property=NRestarts {unit}"), "0", f"restarts of {unit}")


def _use_the_extras(site, host):
    with site.step("Rotate the access log; use the completion and the man page"):
        log = "/var/log/doorstep-access.log"
        host.shell(f"echo access_log = {log} >>{_OWN_SERVICES}")

        def is_logging():
            return host.run("grep", "-q", "meta_data", log, check=False).returncode == 0

        wait_until(is_logging, "the access log", 120, 0.5)
        host.shell(f"logrotate --force /etc/logrotate.d/doorstep; zgrep -q meta_data {log}.1.gz")
        wait_until(is_logging, "the access log after its rotation", 120, 0.5)
        complete = ". /usr/share/bash-completion/completions/doorstep; COMP_WORDS=(doorstep reh); COMP_CWORD=1; "
        expect(host.run("bash", "-c", complete + "_shtab_doorstep; echo $COMPREPLY").stdout, "rehearse\n", "completion")
        host.shell("zgrep -q takeover /usr/share/man/man8/doorstep.8.gz")
