"""Creates instances in Nova's database: one JSON object a line in, "ok" a line out."""

import json
import sys

from nova import objects

objects.register_all()

from nova import config, context  # noqa: E402
from nova.network import model  # noqa: E402


def interface(port):
    subnets = [
        model.Subnet(cidr=cidr, ips=[model.FixedIP(address=address)], enable_dhcp=port.get("dhcp", False))
        for address, cidr in port["addresses"]
    ]
    network = model.Network(id=port["network_id"], label="lab", subnets=subnets, mtu=port["mtu"])
    return model.VIF(id=port["id"], address=port["mac"], network=network, type="ovs")


def create(admin, wanted):
    keys = [
        objects.KeyPair(name=name, public_key=key, type="ssh", user_id="lab", fingerprint="")
        for name, key in wanted["keys"].items()
    ]
    flavor = objects.Flavor(
        id=1,
        flavorid="1",
        name="m1.tiny",
        memory_mb=512,
        vcpus=1,
        root_gb=1,
        ephemeral_gb=0,
        swap=0,
        rxtx_factor=1.0,
        vcpu_weight=0,
        extra_specs={},
        disabled=False,
        is_public=True,
    )
    objects.Instance(
        admin,
        uuid=wanted["id"],
        project_id=wanted["project_id"],
        user_id="lab",
        hostname=wanted["name"],
        display_name=wanted["name"],
        launch_index=0,
        reservation_id="r-lab",
        image_ref="00000000-0000-4000-8000-000000000001",
        root_device_name="/dev/vda",
        user_data=wanted["user_data"],
        key_name=keys[0].name if keys else None,
        key_data=keys[0].public_key if keys else None,
        keypairs=objects.KeyPairList(objects=keys),
        flavor=flavor,
        metadata=wanted["metadata"],
        system_metadata={"image_disk_format": "raw"},
        vm_state="active",
        info_cache=objects.InstanceInfoCache(
            network_info=model.NetworkInfo([interface(port) for port in wanted["ports"]])
        ),
    ).create()


config.parse_args(sys.argv, init_rpc=False)
for line in sys.stdin:
    create(context.get_admin_context(), json.loads(line))
    print("ok", flush=True)
