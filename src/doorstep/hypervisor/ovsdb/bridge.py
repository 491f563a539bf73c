"""Edit br-doorstep, and Doorstep's ports on any bridge, through the local OVSDB."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from doorstep.common.contracts import records
from doorstep.common.contracts.devices import BRIDGE, SwitchPort
from doorstep.common.model.switch import OWNER_KEY, Interface, Switch
from doorstep.hypervisor.ovsdb.database import Database, Operation, as_map, as_uuid, edit_map, is_row

# No port is in this VLAN, so a NORMAL action never sends anything into a patch port.
_DEAD_VLAN = 4095
_RELEASE_SECONDS = 5.0


def additions(switch: Switch, ports: Mapping[str, SwitchPort], datapath_type: str) -> list[Operation]:
    operations = _bridge(switch, datapath_type)
    for number, (name, wanted) in enumerate(ports.items()):
        present = switch.own_interfaces.get(name)
        if present is None:
            operations += _port_addition(name, wanted, f"p{number}")
        elif present.iface_id != wanted.iface_id:
            operations.append(edit_map("Interface", _named(name), "external_ids", {"iface-id": wanted.iface_id}))
    # If a dead row with the same iface-id were deleted later, ovn-controller would drop the live one's flows.
    claimed = {each.iface_id for each in ports.values() if each.iface_id}
    dead = [name for name, each in switch.interfaces.items() if each.ofport == -1 and each.iface_id in claimed]
    return operations + claims(dict.fromkeys(dead))


def removals(switch: Switch, interfaces: Iterable[Interface]) -> list[Operation]:
    return [
        _mutate("Bridge", is_row(switch.bridges[each.bridge].uuid), "ports", "delete", as_uuid(each.port_uuid))
        for each in interfaces
    ]


def claims(iface_ids: Mapping[str, str | None]) -> list[Operation]:
    """Have each of these interfaces carry an OVN port, or none."""
    return [edit_map("Interface", _named(name), "external_ids", {"iface-id": each}) for name, each in iface_ids.items()]


def release(database: Database, switch: Switch, interfaces: Iterable[Interface]) -> None:
    """Remove ports, and wait until the switch has closed them.

    The userspace datapath keeps its socket to a device that was deleted, and would go on using it
    for a new device of the same name.
    """
    progress = {"op": "select", "table": "Open_vSwitch", "where": [], "columns": ["next_cfg", "cur_cfg"]}
    announce = _mutate("Open_vSwitch", [], "next_cfg", "+=", 1)
    wanted = database.transact([*removals(switch, interfaces), announce, progress])[-1]["rows"][0]["next_cfg"]
    deadline = time.monotonic() + _RELEASE_SECONDS
    while database.transact([progress])[0]["rows"][0]["cur_cfg"] < wanted and time.monotonic() < deadline:
        time.sleep(0.01)


def bridge_removal(switch: Switch) -> list[Operation]:
    bridge = switch.bridges.get(BRIDGE)
    return [_mutate("Open_vSwitch", [], "bridges", "delete", as_uuid(bridge.uuid))] if bridge else []


def acknowledgements(interfaces: Iterable[Interface]) -> list[Operation]:
    """Tell Neutron's agent that the facts on these ports have been acted on."""
    return [
        edit_map(
            "Port", is_row(each.port_uuid), "external_ids", {records.READY_KEY: records.acknowledgement(each.facts)}
        )
        for each in interfaces
        if each.facts is not None
    ]


def port_record(database: Database, interface: Interface, key: str) -> str | None:
    """The agent's own records are left out of the Switch, so that writing one starts no reconcile."""
    row = database.rows["Port"].get(interface.port_uuid)
    return row["external_ids"].get(key) if row else None


def record_edits(database: Database, switch: Switch, key: str, wanted: Mapping[str, str]) -> list[Operation]:
    """Give these interfaces' ports these records, and take the key from all others."""
    return [
        edit_map("Port", is_row(each.port_uuid), "external_ids", {key: wanted.get(name)})
        for name, each in switch.interfaces.items()
        if port_record(database, each, key) != wanted.get(name)
    ]


def _named(name: str) -> list[Any]:
    return [["name", "==", name]]


def _mutate(table: str, where: list[Any], *mutation: Any) -> Operation:
    return {"op": "mutate", "table": table, "where": where, "mutations": [list(mutation)]}


def _insert(table: str, label: str, row: Mapping[str, Any]) -> Operation:
    return {"op": "insert", "table": table, "uuid-name": label, "row": row}


def _bridge(switch: Switch, datapath_type: str) -> list[Operation]:
    # In any other fail mode, a bridge that lost its flows would join all the tenants' networks.
    row = {"fail_mode": "secure", "datapath_type": datapath_type}
    present = switch.bridges.get(BRIDGE)
    if present is None:
        fixed = {"name": BRIDGE, "other_config": as_map({"disable-in-band": "true"})}
        return [
            _insert("Interface", "own_interface", {"name": BRIDGE, "type": "internal"}),
            _insert("Port", "own", {"name": BRIDGE, "interfaces": ["named-uuid", "own_interface"]}),
            _insert("Bridge", "bridge", {**row, **fixed, "ports": ["named-uuid", "own"]}),
            _mutate("Open_vSwitch", [], "bridges", "insert", ["named-uuid", "bridge"]),
        ]
    if not present.secure or present.datapath_type != datapath_type:
        return [{"op": "update", "table": "Bridge", "where": is_row(present.uuid), "row": row}]
    return []


def _port_addition(name: str, wanted: SwitchPort, label: str) -> list[Operation]:
    ids = {OWNER_KEY: "1", **({"iface-id": wanted.iface_id} if wanted.iface_id else {})}
    interface: dict[str, Any] = {"name": name, "external_ids": as_map(ids)}
    port: dict[str, Any] = {"name": name, "interfaces": ["named-uuid", f"{label}_interface"]}
    if wanted.patch_peer:
        interface |= {"type": "patch", "options": as_map({"peer": wanted.patch_peer})}
        port["tag"] = _DEAD_VLAN
    return [
        _insert("Interface", f"{label}_interface", interface),
        _insert("Port", label, port),
        _mutate("Bridge", _named(wanted.bridge), "ports", "insert", ["named-uuid", label]),
    ]
