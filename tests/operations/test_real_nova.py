"""What `status`, `trace` and `rehearse` conclude from Nova's answers holds for the real one."""

import json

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

    # A rehearsal asks Nova itself, and must come to the same conclusions.
    assert f"{known.id}  {instance.id}  yes     403   yes" in doorstep.command("rehearse").stdout
    doorstep.configure({"DEFAULT": {"metadata_proxy_shared_secret": SECRET}})
    rehearsal = json.loads(doorstep.command("rehearse", "--json", check=True).stdout)
    assert {port["port_id"]: port["nova_status"] for port in rehearsal["ports"]} == {known.id: 200, foreign.id: 404}

    # With only an instance that Nova does not know, Nova must show that it reads the signed identity.
    site.cloud.destroy(known)
    wait_until(lambda: not site.port_report(known) and doorstep.status()["healthy"], "the host to be healthy", 60)
    site.nova.reconfigure(service_metadata_proxy=False)
    wait_until(lambda: "service_metadata_proxy" in doorstep.command("status").stdout, "the trouble", 180)
    assert "service_metadata_proxy" in doorstep.command("rehearse").stdout
