"""Plan what HAProxy's map and the responder's table say about each guest."""

from collections.abc import Sequence
from typing import Any

from doorstep.agent.plan.slots import Slot, sources_of
from doorstep.agent.snapshot import Port, TrunkParent
from doorstep.common.contracts.guards import PortPolicy, settings_of
from doorstep.common.contracts.identity import MapEntry, Route, signature
from doorstep.common.contracts.table import GuestEntry, SubportEntry, TrunkDetails, TrunkEntry, TrunksDocument
from doorstep.common.model.addresses import alias_prefix, link_local_of, slot_prefix


def guest_key(slots: Sequence[Slot]) -> str:
    """Name a port together with its identity, so that a stale table entry is missed and never mistaken."""
    return key_of(slots[0].owner)


def key_of(owner: int) -> str:
    return f"{owner:010x}"


def vm_of(port: Port) -> str | None:
    """Return the key that groups the ports of one VM.

    A tenant can put any device_id on a port, so only the hypervisor's word groups ports.
    """
    if port.instance_id is None:
        return None
    return _vm_key(port.instance_id, port.vouched, port.parent_port_id or port.port_id)


def vm_of_parent(parent: TrunkParent) -> str:
    return _vm_key(parent.instance_id, parent.vouched, parent.port_id)


def _vm_key(instance_id: str, vouched: bool, port_id: str) -> str:
    return f"vm-{instance_id}" if vouched else f"port-{port_id}"


def guest_entry(
    port: Port, slots: Sequence[Slot], secrets: Sequence[str], policy: PortPolicy, token_keys: tuple[str, ...]
) -> GuestEntry:
    return GuestEntry(
        **port.identity_fields(),
        vm=vm_of(port),
        slots=tuple((each.number, each.address) for each in slots),
        signatures=tuple(signature(secret, port.instance_id) for secret in secrets if port.instance_id),
        token_keys=token_keys,
        policy=policy.policy,
        window_end=policy.window_end,
        link_local=link_local_of(port.mac),
        is_own_nic=bool(port.confirmed_instance_id and port.interface and not port.parent_port_id),
    )


def route_of(guest: GuestEntry, has_additions: bool, audit: bool) -> Route:
    """A guest with no instance has no signature, and one has two while the shared secret is being rotated."""
    if audit or settings_of(guest.policy) or len(guest.signatures) != 1:
        return Route.RESPONDER
    return Route.WITH_TRUNKS if has_additions else Route.DIRECT


def map_entries(port: Port, slots: Sequence[Slot], has_aliases: bool, route: Route, signed: str) -> dict[str, str]:
    addresses = {slot_prefix(slot.number, slot.address): slot.address for slot in slots}
    if has_aliases:
        addresses |= {alias_prefix(slot.number, address): address for address, slot in sources_of(port, slots).items()}
    fields: dict[str, Any] = port.identity_fields() | {"key": guest_key(slots), "proxy_identity": port.proxy_id()}
    return {
        prefix: MapEntry(**fields, route=route, signature=signed, address=address).encode()
        for prefix, address in addresses.items()
    }


def trunks_document(parents: Sequence[TrunkParent]) -> TrunksDocument:
    trunks = []
    for parent in sorted(parents, key=lambda each: each.port_id):
        subports = tuple(
            SubportEntry(each.port_id, each.mac, "vlan", each.vlan, each.network_id, each.cidrs, each.mtu)
            for each in sorted(parent.trunk.subports, key=lambda each: (each.vlan, each.port_id))
        )
        trunks.append(TrunkEntry(parent.mac, parent.port_id, TrunkDetails(parent.trunk.trunk_id, subports)))
    return TrunksDocument(tuple(trunks))
