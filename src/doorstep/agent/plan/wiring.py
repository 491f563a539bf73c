"""Plan the devices that join guests' bridges to br-doorstep, and br-doorstep to the gateway."""

import hashlib
from collections.abc import Iterable

from doorstep.common.contracts import devices
from doorstep.common.contracts.devices import BRIDGE, GATEWAY_PORT, Attachment, BridgePort, MetadataPort, SwitchPort


def attachment_for(ingress: MetadataPort | BridgePort, integration_bridge: str) -> Attachment:
    if isinstance(ingress, BridgePort):
        suffix = _suffix(ingress.bridge)
        return Attachment(ingress.bridge, devices.OUTER_PATCH + suffix, devices.INNER_PATCH + suffix, is_patch=True)
    suffix = _suffix(ingress.name)
    # Two interfaces with one iface-id would take turns, so ours stands by while another has it.
    iface_id = None if ingress.held_by else ingress.name
    return Attachment(integration_bridge, devices.OUTER_VETH + suffix, devices.INNER_VETH + suffix, False, iface_id)


def switch_ports_for(attachments: Iterable[Attachment]) -> dict[str, SwitchPort]:
    ports = {GATEWAY_PORT: SwitchPort(BRIDGE)}
    for each in sorted(attachments, key=lambda each: each.inner):
        ports[each.outer] = SwitchPort(each.bridge, each.inner if each.is_patch else None, each.iface_id)
        ports[each.inner] = SwitchPort(BRIDGE, each.outer if each.is_patch else None)
    return ports


def _suffix(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:11]
