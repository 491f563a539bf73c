"""Each row of the manual's table of the boot window, with real Nova and QEMU."""

import pytest

from doorstep.common.contracts import lease
from lab.whole_cloud.tenant import METADATA, Tenant
from tests.whole_cloud import checks

POLICY = {"user_data": "boot", "boot_seconds": 3600}


class Scene:
    def __init__(self, cloud):
        self.cloud, self.tenant = cloud, Tenant(cloud, "red")
        self.tenant.neutron.update("network", self.tenant.network["id"], metadata_policy=POLICY)
        self.server = self.tenant.boot("one", checks.user_data("first"))

    def act(self, action, status="ACTIVE", **details):
        self.server.nova("POST", "/action", {action: details or None})
        self.server.wait_status(status)

    def booted_at(self):
        """The hosts share this machine's uptime."""
        checks.wait_served_only_by(self.cloud, self.server.port["id"], self.server.host)
        return self.cloud.doorsteps[self.server.host].port(self.server.port["id"])["metadata_policy"]["booted_at"]

    def user_data_status(self):
        return self.server.ssh(f"curl -s -o /dev/null -w '%{{http_code}}' {METADATA}/openstack/latest/user_data").stdout


@pytest.fixture(scope="module")
def scene(cloud):
    return Scene(cloud)


def resize(scene):
    scene.act("resize", "VERIFY_RESIZE", flavorRef="larger")
    scene.server.nova("POST", "/action", {"confirmResize": None})
    scene.server.wait_status("ACTIVE")


def reboot_from_inside(scene):
    boot = checks.boot_id(scene.server)
    scene.server.ssh("(sleep 1; reboot -f) >/dev/null 2>&1 &")
    ask = "cat /proc/sys/kernel/random/boot_id"
    scene.cloud.wait_until(lambda: scene.server.ssh(ask, check=False, connect_timeout=5).stdout not in ("", boot), "it")


def attach_a_nic(scene):
    network = scene.tenant.neutron.network("10.0.1.0/24", metadata_policy=POLICY)
    attached = scene.server.nova("POST", "/os-interface", {"interfaceAttachment": {"net_id": network["id"]}})
    checks.wait_served_only_by(scene.cloud, port_id := attached["interfaceAttachment"]["port_id"], scene.server.host)
    assert scene.cloud.doorsteps[scene.server.host].port(port_id)["metadata_policy"]["booted_at"] == scene.booted_at()
    scene.server.nova("DELETE", f"/os-interface/{port_id}")
    checks.wait_served_only_by(scene.cloud, port_id, None)


def migrate(scene):
    source = scene.server.host
    scene.act("os-migrateLive", host=None, block_migration=True, disk_over_commit=False)
    assert scene.server.host != source


def lose_every_record(scene):
    """This is how a host looks after a takeover."""
    doorstep = scene.cloud.doorsteps[scene.server.host]
    doorstep.stop()
    doorstep.host.vsctl("remove", "Port", f"tap{scene.server.port['id'][:11]}", "external_ids", '"doorstep:boot"')
    doorstep.start()


OPENS = {
    "soft reboot": lambda scene: scene.act("reboot", type="SOFT"),
    "hard reboot": lambda scene: scene.act("reboot", type="HARD"),
    "rebuild": lambda scene: scene.act("rebuild", imageRef=scene.cloud.image_id),
    "start": lambda scene: (scene.act("os-stop", "SHUTOFF"), scene.act("os-start")),
    "rescue": lambda scene: scene.act("rescue", "RESCUE", rescue_image_ref=scene.cloud.image_id),
    "unrescue": lambda scene: scene.act("unrescue"),
    "unshelve": lambda scene: (scene.act("shelve", "SHELVED_OFFLOADED"), scene.act("unshelve")),
    "resize": resize,
}
STAYS = {
    "takeover": lose_every_record,
    "reboot from inside": reboot_from_inside,
    "attaching a NIC": attach_a_nic,
    "unpause": lambda scene: (scene.act("pause", "PAUSED"), scene.act("unpause")),
    "resume": lambda scene: (scene.act("suspend", "SUSPENDED"), scene.act("resume")),
    "live migration": migrate,
}


@pytest.mark.parametrize("step", OPENS)
def test_a_boot_opens_the_window(scene, step):
    began = lease.now()
    OPENS[step](scene)
    scene.server.wait_ssh()
    assert scene.booted_at() >= began
    assert scene.user_data_status() == "200"


@pytest.mark.parametrize("step", STAYS)
def test_nothing_else_moves_it(scene, step):
    before = scene.booted_at()
    STAYS[step](scene)
    scene.server.wait_ssh()
    # Two hosts compare times in whole seconds.
    assert abs(scene.booted_at() - before) <= 2
    assert scene.user_data_status() == "200"


def test_it_closes(scene):
    scene.tenant.neutron.update("port", scene.server.port["id"], metadata_policy={"boot_seconds": 10})
    scene.cloud.wait_until(lambda: scene.user_data_status() == "403", "the window to close")
    checks.assert_hosts_are_well(scene.cloud)
