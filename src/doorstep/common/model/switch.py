"""The local Open vSwitch, as its database describes it."""

from collections.abc import Mapping
from dataclasses import dataclass

BRIDGE = "br-doorstep"
# In external_ids of every interface that Doorstep made. The value is a format version.
OWNER_KEY = "doorstep:owner"
# The keys by which Nova and libvirt name an interface's VM.
VM_KEYS = ("vm-uuid", "vm-id")


@dataclass(frozen=True, slots=True)
class Interface:
    name: str
    bridge: str
    # None until the switch has opened the device, and -1 if it could not.
    ofport: int | None
    external_ids: Mapping[str, str]
    port_uuid: int
    port_external_ids: Mapping[str, str]
    mtu: int | None = None
    link_down: bool = False
    uuid: int = 0

    @property
    def is_ours(self) -> bool:
        return OWNER_KEY in self.external_ids

    @property
    def is_open(self) -> bool:
        return self.ofport is not None and self.ofport > 0

    @property
    def iface_id(self) -> str | None:
        return self.external_ids.get("iface-id")

    @property
    def vm_id(self) -> str | None:
        return next(filter(None, map(self.external_ids.get, VM_KEYS)), None)


@dataclass(frozen=True, slots=True)
class Bridge:
    uuid: int
    datapath_type: str
    secure: bool


@dataclass(frozen=True, slots=True)
class Switch:
    external_ids: Mapping[str, str]
    bridges: Mapping[str, Bridge]
    # Other people's interfaces, and Doorstep's own, by name.
    interfaces: Mapping[str, Interface]
    own_interfaces: Mapping[str, Interface]

    @property
    def integration_bridge(self) -> str:
        return self.external_ids.get("ovn-bridge", "br-int")

    @property
    def default_driver(self) -> str:
        return "ovn" if self.external_ids.get("ovn-remote") else "ovs"
