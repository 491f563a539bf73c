"""This is the local Open vSwitch, as its database describes it."""

from collections.abc import Mapping

from msgspec import Struct

# Every interface that Doorstep made has this key in external_ids. The value is a format version.
OWNER_KEY = "doorstep:owner"


def vm_id_in(external_ids: Mapping[str, str]) -> str | None:
    """Nova names an interface's VM by the first of these keys, and libvirt by the second."""
    return external_ids.get("vm-uuid") or external_ids.get("vm-id") or None


def plug(row: int, ofport: int | None, iface_id: str | None, vm_id: str | None) -> str:
    """For as long as none of these changes, an interface leads to the same VM."""
    return f"{row:x} {ofport} {iface_id} {vm_id}"


class Interface(Struct, frozen=True):
    name: str
    bridge: str
    # This is None until the switch has opened the device, and -1 if it could not.
    ofport: int | None
    uuid: int
    port_uuid: int
    iface_id: str | None = None
    attached_mac: str | None = None
    vm_id: str | None = None
    # These are the records under FACTS_KEY and READY_KEY on the interface's port.
    facts: str | None = None
    acknowledgement: str | None = None
    mtu: int | None = None
    link_down: bool = False
    # The acknowledgement is for these very facts.
    is_acknowledged: bool = False
    # This is the kernel's index of the device, or 0.
    index: int = 0

    @property
    def is_open(self) -> bool:
        return self.ofport is not None and self.ofport > 0

    @property
    def plug(self) -> str:
        return plug(self.uuid, self.ofport if self.is_open else None, self.iface_id, self.vm_id)


class Bridge(Struct, frozen=True):
    uuid: int
    datapath_type: str
    secure: bool


class Switch(Struct, frozen=True):
    external_ids: Mapping[str, str]
    bridges: Mapping[str, Bridge]
    # These are other people's interfaces, and Doorstep's own, by name.
    interfaces: Mapping[str, Interface]
    own_interfaces: Mapping[str, Interface]
    # `ovs-ctl` is putting back the flows that it saved before a restart.
    is_restoring: bool = False

    @property
    def integration_bridge(self) -> str:
        return self.external_ids.get("ovn-bridge", "br-int")

    @property
    def default_driver(self) -> str:
        return "ovn" if self.external_ids.get("ovn-remote") else "ovs"
