"""The real `openstack network channel` commands. test_channels.py covers enable and disable with guests."""

import json
import shlex

from tests.openstack.cloud import CHANNEL, OPEN


def test_an_admin_creates_changes_and_deletes_a_channel(ovn_cloud):
    admin, first, second = ovn_cloud.admin, ovn_cloud.neutron.client(), ovn_cloud.neutron.client()

    def openstack(client, line, check=True):
        return ovn_cloud.neutron.openstack(client, "network", "channel", *shlex.split(line), check=check)

    created = openstack(
        admin,
        "create metrics --protocol http --port 8082 --backend 192.0.2.8:9091 --idle-timeout 60 "
        f"--header X-Scope={{project_id}} --header X-Kept=a=b --project {first.project_id} -f json",
    )
    channel = json.loads(created.stdout)
    assert channel["headers"] == {"X-Scope": "{project_id}", "X-Kept": "a=b"}
    assert (channel["idle_timeout"], channel["projects"]) == (60, [first.project_id])

    openstack(
        admin,
        "set metrics --backend 192.0.2.9:9091 --header x-scope=all --idle-timeout '' "
        f"--project {second.project_id} --withdraw {first.project_id}",
    )
    shown = json.loads(openstack(admin, f"show {channel['id']} -f json").stdout)
    assert {field: shown[field] for field in channel} == channel | {
        "backends": ["192.0.2.8:9091", "192.0.2.9:9091"],
        "headers": {"x-scope": "all", "X-Kept": "a=b"},
        "idle_timeout": None,
        "projects": [second.project_id],
    }

    network = second.network(name="private", **{OPEN: [channel["id"]]})
    listed = openstack(second, "list --network private --long -f value -c Name -c Backends")
    assert listed.stdout == "metrics None\n"
    assert "No channel with a name or ID of 'metrics'" in openstack(first, "show metrics", False).stderr

    spare = ovn_cloud.channel()
    refused = openstack(admin, f"delete metrics {spare['name']}", check=False)
    assert (refused.returncode, "open on 1 network" in refused.stderr) == (1, True)
    assert [left["name"] for left in admin.list(CHANNEL, id=[spare["id"], channel["id"]])] == ["metrics"]
    assert second.show("network", network["id"])[OPEN] == [channel["id"]]
