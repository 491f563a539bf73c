"""What HAProxy and the responder are told about each guest."""

import hmac
from collections.abc import Sequence
from enum import IntEnum

from doorstep.agent.plan.flows import Lease
from doorstep.common.contracts.table import Json, proxy_identity
from doorstep.common.model.addresses import slot_prefix
from doorstep.common.model.ports import Port

# How a guest's metadata requests are routed.
DIRECT, WITH_TRUNKS, NO_INSTANCE = "direct", "trunks", "none"


class Field(IntEnum):
    """The fields of a value in guests.map, which "|" separates. New ones go at the end."""

    GUEST = 1
    ROUTE = 2
    INSTANCE_ID = 3
    PROJECT_ID = 4
    SIGNATURE = 5
    ADDRESS = 6
    NETWORK_ID = 7
    PORT_ID = 8
    PROXY_IDENTITY = 9


def signature(secret: str, instance_id: str) -> str:
    return hmac.new(secret.encode(), instance_id.encode(), "sha256").hexdigest()


def guest_key(leases: Sequence[Lease]) -> str:
    """Names a port with its identity, so that a stale table entry is missed, never mistaken."""
    return f"{leases[0].claim:010x}"


def map_entries(port: Port, leases: Sequence[Lease], has_trunks: bool, secret: str) -> dict[str, str]:
    instance_id = port.instance_id or ""
    fields = {
        Field.GUEST: guest_key(leases),
        Field.ROUTE: NO_INSTANCE if not instance_id else WITH_TRUNKS if has_trunks else DIRECT,
        Field.INSTANCE_ID: instance_id,
        Field.PROJECT_ID: port.project_id,
        Field.SIGNATURE: signature(secret, instance_id) if instance_id else "",
        Field.NETWORK_ID: port.network_id,
        Field.PORT_ID: port.port_id,
        Field.PROXY_IDENTITY: proxy_identity(instance_id, port.project_id, port.port_id),
    }
    return {
        slot_prefix(lease.slot, lease.address): "|".join(fields.get(field, lease.address) for field in Field)
        for lease in leases
    }


def guest_entry(port: Port, leases: Sequence[Lease], machine: str | None) -> Json:
    return {
        "port_id": port.port_id,
        "instance_id": port.instance_id,
        "project_id": port.project_id,
        "network_id": port.network_id,
        "machine": machine,
        "slots": [[lease.slot, lease.address] for lease in leases],
    }


def machine_of(port: Port) -> str | None:
    """What a port shares with the ports whose trunks it may see.

    A tenant can put any device_id on a port, so only the hypervisor's word groups ports.
    """
    if port.instance_id is None:
        return None
    return f"vm-{port.instance_id}" if port.vouched else f"port-{port.parent_port_id or port.port_id}"


def trunks_entry(parents: Sequence[Port]) -> Json:
    return {
        "trunks": [
            {
                "mac_address": parent.mac,
                "port_id": parent.port_id,
                "trunk_details": {
                    "trunk_id": parent.trunk.trunk_id,
                    "sub_ports": [
                        {
                            "port_id": subport.port_id,
                            "mac_address": subport.mac,
                            "segmentation_type": "vlan",
                            "segmentation_id": subport.vlan,
                            "network_id": subport.network_id,
                            "cidrs": None if subport.cidrs is None else list(subport.cidrs),
                            "mtu": subport.mtu,
                        }
                        for subport in sorted(parent.trunk.subports, key=lambda each: (each.vlan, each.port_id))
                    ],
                },
            }
            for parent in sorted(parents, key=lambda each: each.port_id)
            if parent.trunk
        ]
    }
