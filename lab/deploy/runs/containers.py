"""One host's whole life with the image, under podman's quadlets."""

from lab.deploy.inspection import expect_no_trace, installed_version
from lab.deploy.site import expect, server_of, wait_healthy
from lab.upstream import Upstream

_CONTAINERS = "doorstep-agent", "doorstep-proxy", "doorstep-responder"


def main(site, _short):
    [host] = site.add_hosts(1, Upstream(site.lab))
    port = site.cloud.boot(site.cloud.network("10.0.0.0/24"), host)
    method = {"doorstep_method": "container"}
    this, following = (method | {"doorstep_image": f"docker-archive:/srv/{each}.tar"} for each in ("this", "next"))
    site.poll(port)

    with site.step("Check mode, on a host without Doorstep"):
        site.play("deploy", [host], "--check", **this)
        expect_no_trace(host)
    with site.step("Take over", interrupts=[port]):
        site.play("deploy", [host], **this)
        expect(server_of(port), "doorstep", "who serves")
    with site.step("Run the playbook again, and the health check"):
        site.expect_no_change("deploy", [host], **this)
        site.expect_no_change("deploy", [host], "--check", **this)
        host.run("podman", "healthcheck", "run", "doorstep-agent")
    with site.step("Reboot", interrupts=[port]):
        host.reboot(port.guest)
        wait_healthy(host)
    for _ in range(3):
        site.poll(site.cloud.boot(port.network, host), pause=0.02)
    for name in _CONTAINERS:
        with site.step(f"Restart {name} five times, under load"):
            for _ in range(5):
                host.run("systemctl", "restart", name)
                wait_healthy(host)
    with site.step("Upgrade all three, under load"):
        old = installed_version(host)
        site.play("deploy", [host], **following)
        [new] = {host.shell(f"podman exec {name} doorstep --version").split()[-1] for name in _CONTAINERS}
        host.run("dpkg", "--compare-versions", old, "lt", new)
    with site.step("Roll back and purge", interrupts=[port]):
        site.play("rollback", [host], **method, doorstep_purge=True)
        expect(server_of(port), "stock", "who serves")
        # The playbook leaves the images that it pulled under their own names.
        host.run("podman", "rmi", "--all")
        expect_no_trace(host)
