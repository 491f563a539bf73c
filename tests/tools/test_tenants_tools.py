"""The manual's examples for Terraform, Heat and Ansible, each run by its real tool. Only `./run tools` runs these."""

import json
import shutil

import pytest

from lab import conda
from lab.agent import write_ini
from lab.openstack.keystone import Keystone
from lab.openstack.neutron import Neutron
from lab.openstack.services import MariaDb, RabbitMq
from lab.openstack.venvs import ANSIBLE, CHECKOUT, HEAT
from lab.openstack.wsgi import Api
from lab.ovn import OvnCentral
from lab.site import Lab
from lab.system import run, wait_until
from lab.whole_cloud.control import token_check


class Cloud:
    def __init__(self, lab):
        self.lab, self.keystone = lab, Keystone(lab)
        self.services = self.keystone.add_account("services", "services", ("admin", "service"))
        self.neutron = Neutron(lab, OvnCentral(lab), True, token_check(self.services), keystone=self.keystone)
        self.keystone.add_service("network", self.neutron.url)
        self.tenant = self.keystone.add_account("red", "red")
        keys = {"name": "licence", "protocol": "tcp", "port": 1688, "backends": ["192.0.2.7:1688"], "shared": True}
        self.channel_id = self.neutron.admin.create("external_service_channel", **keys)["id"]

    def example(self, first_words, name):
        """The network gets this name."""
        blocks = (CHECKOUT / "docs/channels-api.md").read_text().split("```")[1::2]
        [found] = [block.partition("\n")[2] for block in blocks if first_words in block]
        return found.replace("CHANNEL_ID", self.channel_id).replace("private", name)

    def settings_of(self, name):
        [network] = self.neutron.admin.list("network", name=name)
        return network["external_service_channels"] == [self.channel_id] and network["metadata_policy"]


POLICY = {"hop_limit": 1, "refuse_proxied": True}


@pytest.fixture(scope="module")
def cloud():
    with Lab() as lab:
        yield Cloud(lab)


def test_opentofu_sets_both_and_a_second_plan_shows_no_change(cloud):
    folder, plugins = (
        cloud.lab.folder("tofu"),
        conda.program("terraform-provider-openstack", "1.31.0").parents[1] / "plugins",
    )
    provider = (
        'terraform {\nrequired_providers {\nopenstack = {source = "registry.terraform.io/hashicorp/openstack"}\n}\n}\n'
    )
    (folder / "main.tf").write_text(provider + cloud.example("value_specs = {", "by-tofu"))
    tofu = conda.program("opentofu", "1.11.5").with_name("tofu")
    for words in (("init", f"-plugin-dir={plugins}"), ("apply", "-auto-approve"), ("plan", "-detailed-exitcode")):
        run(tofu, *words, "-no-color", cwd=folder, env=cloud.tenant.env | {"HOME": str(folder)})
    assert cloud.settings_of("by-tofu") == POLICY


def test_ansible_sets_both_and_a_second_run_changes_nothing(cloud):
    folder = cloud.lab.folder("ansible")
    (folder / "tasks.yml").write_text(cloud.example("openstack.cloud.resource", "by-ansible"))
    (folder / "play.yml").write_text(
        json.dumps([{"hosts": "localhost", "gather_facts": False, "tasks": [{"import_tasks": "tasks.yml"}]}])
    )
    env = ANSIBLE.env | cloud.tenant.env | {"HOME": str(folder), "LC_ALL": "C.UTF-8"}
    outputs = [
        run(ANSIBLE.program("ansible-playbook"), "play.yml", cwd=folder, env=env, input="", timeout=300).stdout
        for _ in range(2)
    ]
    assert ("changed=1" in outputs[0], "changed=0" in outputs[1], cloud.settings_of("by-ansible")) == (
        True,
        True,
        POLICY,
    )


def test_heat_sets_both_and_changes_them_in_place(cloud):
    lab, rabbit, folder = cloud.lab, RabbitMq(cloud.lab), cloud.lab.folder("heat")
    shutil.copy(HEAT.path / "etc/heat/api-paste.ini", folder)
    default = {"transport_url": rabbit.url, "num_engine_workers": 1, "auth_encryption_key": "k" * 32}
    sections = {
        "DEFAULT": default | {"deferred_auth_method": "password", "rpc_response_timeout": 120, "debug": True},
        "database": {"connection": MariaDb(lab).database("heat")},
    }
    sections |= {
        "paste_deploy": {"api_paste_config": folder / "api-paste.ini"},
        "clients_keystone": {"auth_uri": cloud.keystone.url},
    }
    write_ini(config := folder / "heat.conf", sections | token_check(cloud.services))
    run(HEAT.program("heat-manage"), "--config-file", config, "db_sync", env=HEAT.env, timeout=300)
    rabbit.wait()
    engine = lab.daemon("heat-engine", HEAT.program("heat-engine"), "--config-file", config, env=HEAT.env)
    (home := lab.folder("heat/.heat")).joinpath("heat.conf").symlink_to(config)
    api = Api(lab, "heat-api", HEAT, "heat.wsgi.api", 8004, {"HOME": str(home.parent)})
    api.wait()
    engine.wait_until(lambda: "is started" in engine.output(), "Heat's engine", 120)
    token, path = cloud.keystone.token(cloud.tenant), f"/v1/{cloud.keystone.find('project', 'red')}/stacks"

    def apply(method, place, verb, template):
        body = {"template": template} | ({"stack_name": "one"} if verb == "CREATE" else {})
        headers = {"X-Auth-Token": token, "X-Auth-User": "red", "X-Auth-Key": cloud.tenant.password}
        api.send(method, place, body, headers)

        def ended():
            [stack] = api.call(token, "GET", path)["stacks"]
            return stack if stack["stack_status"] in (f"{verb}_COMPLETE", f"{verb}_FAILED") else None

        stack = wait_until(ended, "the stack", 300, 1)
        assert stack["stack_status"] == f"{verb}_COMPLETE", stack["stack_status_reason"]
        return stack["id"], cloud.neutron.admin.list("network", name="by-heat")[0]["id"]

    template = cloud.example("heat_template_version", "by-heat")
    made = apply("POST", path, "CREATE", template)
    assert cloud.settings_of("by-heat") == POLICY
    assert apply("PUT", f"{path}/one/{made[0]}", "UPDATE", template.replace("hop_limit: 1", "hop_limit: 2")) == made
    assert cloud.settings_of("by-heat") == POLICY | {"hop_limit": 2}
