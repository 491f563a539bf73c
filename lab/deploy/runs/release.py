"""Upgrade from the last release, with real Nova and Neutron: its state, its port records and its tables."""

import shutil
import signal
import zipfile
from dataclasses import dataclass

from lab.agent import SECRET
from lab.backends import Echo
from lab.clouds.base import new_id, new_mac
from lab.deploy.artifacts import RELEASED
from lab.deploy.host import STOCK, STOCK_FILE
from lab.deploy.inspection import expect_no_trace, installed_version, pids
from lab.deploy.site import OFFLINE, expect, server_of, wait_healthy
from lab.guards import token_of
from lab.guest import Guest
from lab.openstack.neutron import Neutron
from lab.openstack.nova import Nova
from lab.openstack.ovs_agent import plug
from lab.system import wait_until
from lab.traffic import META_DATA

_CHANNEL, _OPEN = "external_service_channel", "external_service_channels"
# This is how that release was installed.
_INSTALL = f"""
/srv/python/bin/python -m venv /opt/doorstep
/opt/doorstep/bin/pip install {" ".join(OFFLINE)} /srv/wheels/released/*.whl
ln -s /opt/doorstep/bin/doorstep /usr/local/bin/
install -D -m 600 {STOCK_FILE} /etc/doorstep/doorstep.conf
systemd-sysusers /opt/doorstep/share/doorstep/doorstep.sysusers
cp /opt/doorstep/share/doorstep/systemd/doorstep-agent.service /etc/systemd/system/
"""


@dataclass
class _Vm:
    guest: Guest
    instance_id: str
    network_id: str = ""


class _Cloud:
    def __init__(self, site):
        self._site, self._code = site, site.lab.directory / "plugin"
        self._unpack("released")
        self.neutron = Neutron(site.lab, site.cloud.ovn, channels=True, code=self._code)
        # There is one Neutron server, and Nova's cache covers its restart.
        self.nova = Nova(site.lab, self.neutron, cache_seconds=3600)
        self.tenant, self.backend = self.neutron.client(), Echo(site.lab)
        self.channels = []

    def boot(self, host):
        """Its policy sends it the long way, where the releases differ most."""
        network = self.tenant.network("10.0.0.0/24", metadata_policy={"refuse_proxied": True, "hop_limit": 1})
        instance = self.nova.add_instance(project_id=self.tenant.project_id)
        port = self.neutron.bind(self.tenant.create("port", network_id=network["id"]), host, instance.id)
        guest = Guest(host, port["mac_address"], self.tenant.cidrs(port), via="10.0.0.2")
        plug(guest, port)
        return _Vm(guest, instance.id, network["id"])

    def add_channel(self, vms):
        """Return once these guests reach it, and all the earlier ones."""
        number = 2000 + len(self.channels)
        fields = {"protocol": "tcp", "port": number, "backends": [str(self.backend)]}
        self.channels.append(
            self.neutron.admin.create(_CHANNEL, name=f"c{number}", projects=[self.tenant.project_id], **fields)
        )
        for vm in vms:
            self.tenant.update("network", vm.network_id, **{_OPEN: [each["id"] for each in self.channels]})
            for channel in self.channels:
                wait_until(lambda vm=vm, channel=channel: _echoes(vm, channel), f"channel {channel['name']}", 120, 0.2)

    def upgrade_plugin(self):
        self.neutron.api.stop(signal.SIGKILL)
        self._unpack("this")
        self.neutron.manage("--subproject", "doorstep", "upgrade", "heads")
        self.neutron.api.start()
        self.neutron.wait()

    def _unpack(self, version):
        shutil.rmtree(self._code, ignore_errors=True)
        [wheel] = self._site.work.glob(f"wheels/{version}/*.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(self._code)


def _echoes(vm, channel):
    try:
        with vm.guest.connect(channel["port"], timeout=5) as connection:
            connection.sendall(b"hello")
            return connection.recv(5) == b"hello"
    except OSError:
        return False


def _plain_vm(site, host, nova):
    """Only the record that `doorstep port add` leaves on its port says who it is."""
    host.shell(
        f"mkdir -p /etc/neutron; printf '[DEFAULT]\\nnova_metadata_host = {nova.address}\\n"
        f"nova_metadata_port = {nova.port}\\nmetadata_proxy_shared_secret = {SECRET}\\n' >{STOCK_FILE}"
    )
    host.shell(_INSTALL + "systemctl enable --now doorstep-agent")
    instance, guest = nova.add_instance(), Guest(host, new_mac(), ["10.0.0.5/24"])
    host.vsctl("add-port", "br-int", guest.tap)
    identity = "--instance", instance.id, "--project", instance.project_id, "--network", new_id()
    host.run("doorstep", "port", "add", guest.tap, *identity, "--mac", guest.mac, "--ip", *guest.cidrs, "--wait=100")
    return _Vm(guest, instance.id)


def main(site, _short):
    cloud = _Cloud(site)
    first, second = site.add_hosts(2, cloud.nova)
    [plain] = site.add_hosts(1)
    vms = [cloud.boot(first), cloud.boot(second)]
    for vm in (*vms, _plain_vm(site, plain, cloud.nova)):
        site.poll(vm)
    [wheel] = site.artifacts.files("wheels/this/*.whl")
    by_wheel = {"doorstep_method": "wheel", "doorstep_wheel": wheel, "doorstep_pip_arguments": OFFLINE}

    def upgrade(host, **variables):
        responder, slots, old = pids(host, "responder"), _slots(host), installed_version(host)
        site.play("deploy", [host], **variables)
        host.run("dpkg", "--compare-versions", old, "lt", wait_healthy(host)["version"])
        expect(pids(host, "responder") & responder, set(), "the old responder")
        expect(_slots(host), slots, "the ports and their slots")

    with site.step("The last release takes over two hosts", interrupts=vms):
        for host in (first, second):
            host.shell(_INSTALL)
            moves = "--start=systemctl enable --now doorstep-agent", f"--stop=systemctl disable --now {STOCK}"
            host.run("doorstep", "takeover", *moves, "--wait=120")
    with site.step("Old plugin, old agents: open a channel"):
        cloud.add_channel(vms)
    with site.step("Upgrade one host by wheel, with a channel connection open"), vms[0].guest.connect(2000) as held:
        token = token_of(vms[0].guest)
        upgrade(first, **by_wheel)
        expect(vms[0].guest.request(META_DATA, headers=token).status, 200, "a session token from before")
        expect(vms[0].guest.request(META_DATA, headers={"Via": "a"}).status, 403, "a request that a guard refuses")
        held.sendall(b"still")
        expect(held.recv(5), b"still", "the open connection")
        site.expect_no_change("deploy", [first], **by_wheel)
    with site.step("Upgrade a plain Open vSwitch host, with its port record"):
        upgrade(plain, **by_wheel, doorstep_stock_service="")
    with site.step("Old plugin, new agent: a new guest and a new channel"):
        vms.append(cloud.boot(first))
        site.poll(vms[-1])
        cloud.add_channel(vms)
    with site.step("Upgrade the plugin, with its tables"):
        before = [cloud.neutron.admin.show(_CHANNEL, each["id"]) for each in cloud.channels]
        cloud.upgrade_plugin()
        for old in before:
            new = cloud.neutron.admin.show(_CHANNEL, old["id"])
            # Neutron shows this older name of project_id only after certain requests to that server.
            old.pop("tenant_id", None)
            expect({key: new.get(key) for key in old}, old, "the channel")
    with site.step("New plugin, old agent: a new guest and a new channel"):
        expect(RELEASED in installed_version(second), True, "the second host has the last release")
        vms.append(cloud.boot(second))
        site.poll(vms[-1])
        cloud.add_channel(vms)
    with site.step("Upgrade the other host from the wheel to the package"):
        upgrade(second, doorstep_packages=site.artifacts.files("debs/this/*.deb"))
    with site.step("Reboot it", interrupts=vms[1:2]):
        second.reboot(vms[1].guest, vms[3].guest)
        wait_healthy(second)
        site.wait_served(vms[3])
    with site.step("Roll back and purge both", interrupts=vms):
        for host, variables in ((first, by_wheel), (second, {})):
            site.play("rollback", [host], **variables, doorstep_purge=True)
            expect_no_trace(host)
        expect({server_of(vm) for vm in vms}, {"stock"}, "who serves")


def _slots(host):
    return {port["port_id"]: port["slots"] for port in wait_healthy(host)["ports"]}
