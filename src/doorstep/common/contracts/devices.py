"""Name the devices that Doorstep makes, and the two ways in which a guest's frames reach them."""

from msgspec import Struct

BRIDGE = "br-doorstep"
# This is the gateway's own end of its link, inside its namespace.
GATEWAY_DEVICE = "gateway"
GATEWAY_PORT = "ds-gateway"
# The names of an attachment's two ends begin with these.
OUTER_VETH, INNER_VETH = "dso-", "dsi-"
OUTER_PATCH, INNER_PATCH = "dsp-", "dsq-"


class MetadataPort(Struct, frozen=True):
    """On OVN, guests reach Doorstep through their network's localport."""

    name: str
    mac: str
    # This is set while an interface of the stock agent carries the localport's iface-id.
    held_by: str | None = None


class BridgePort(Struct, frozen=True):
    """Elsewhere, flows on the guest's own bridge pick its packets out by port number."""

    bridge: str
    ofport: int


class Attachment(Struct, frozen=True):
    """A veth or patch pair joins a guests' bridge, where `outer` is, to br-doorstep, where `inner` is."""

    bridge: str
    outer: str
    inner: str
    is_patch: bool
    iface_id: str | None = None


class SwitchPort(Struct, frozen=True):
    """Doorstep wants this port of its own on a bridge."""

    bridge: str
    patch_peer: str | None = None
    iface_id: str | None = None
