"""What `status` and `trace` conclude from Nova's answers holds for the real one."""

from lab.agent import SECRET
from lab.deployment import Deployment
from lab.openstack.nova import Nova
from lab.system import wait_until


def test_a_wrong_secret_and_an_unknown_instance_are_told_apart(lab):
    site = Deployment(lab, "ovs", nova=Nova(lab))
    doorstep, instance = site.doorstep, site.nova.add_instance()
    known = site.boot(instance_id=instance.id, project_id=instance.project_id)
    foreign = site.boot(instance_id=instance.id, project_id="another")
    wait_until(lambda: doorstep.command("trace", known.id).returncode == 0, "Nova to know the instance", 60)
    assert doorstep.status()["healthy"]
    assert f"Nova has no instance {instance.id} in project another" in doorstep.command("trace", foreign.id).stdout

    doorstep.configure({"DEFAULT": {"metadata_proxy_shared_secret": SECRET + "x"}})
    assert [each["code"] for each in doorstep.status()["troubles"]] == ["wrong_secret"]
    wait_until(lambda: "refuses Doorstep's signature" in doorstep.command("trace", known.id).stdout, "the refusal")
