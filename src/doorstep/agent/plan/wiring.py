"""The devices that join guests' bridges to br-doorstep, and br-doorstep to the gateway."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter

from doorstep.common.model.ports import BridgePort, MetadataPort
from doorstep.common.model.switch import BRIDGE

GATEWAY_PORT = "ds-gateway"
OUTER_VETH, _INNER_VETH = "dso-", "dsi-"
_OUTER_PATCH, _INNER_PATCH = "dsp-", "dsq-"


@dataclass(frozen=True, slots=True)
class Attachment:
    """A veth or patch pair. `outer` is on the guests' bridge, and `inner` on br-doorstep."""

    bridge: str
    outer: str
    inner: str
    is_patch: bool
    iface_id: str | None = None


@dataclass(frozen=True, slots=True)
class Plug:
    """One of Doorstep's ports on a bridge."""

    bridge: str
    patch_peer: str | None = None
    iface_id: str | None = None


def attachment_for(way_in: MetadataPort | BridgePort, integration_bridge: str) -> Attachment:
    if isinstance(way_in, BridgePort):
        suffix = _suffix(way_in.bridge)
        return Attachment(way_in.bridge, _OUTER_PATCH + suffix, _INNER_PATCH + suffix, is_patch=True)
    suffix = _suffix(way_in.name)
    # Two interfaces with one iface-id would take turns, so ours stands by while another has it.
    iface_id = None if way_in.held_by else way_in.name
    return Attachment(integration_bridge, OUTER_VETH + suffix, _INNER_VETH + suffix, False, iface_id)


def plugs_for(attachments: Iterable[Attachment]) -> Mapping[str, Plug]:
    plugs = {GATEWAY_PORT: Plug(BRIDGE)}
    for each in sorted(attachments, key=attrgetter("inner")):
        plugs[each.outer] = Plug(each.bridge, each.inner if each.is_patch else None, each.iface_id)
        plugs[each.inner] = Plug(BRIDGE, each.outer if each.is_patch else None)
    return plugs


def count_standing_by(veths: Iterable[str], plugs: Mapping[str, Plug]) -> int:
    return sum(plugs[name].iface_id is None for name in veths)


def veth_ends(name: str) -> tuple[str, ...]:
    """Both ends, if this is one end of an attachment's veth pair."""
    ends = OUTER_VETH, _INNER_VETH
    return tuple(end + name[len(end) :] for end in ends) if name.startswith(ends) else ()


def is_outer_patch(name: str) -> bool:
    return name.startswith(_OUTER_PATCH)


def _suffix(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:11]
