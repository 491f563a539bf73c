"""Decide when each VM booted, by the host's uptime. No I/O.

The start of a VM's QEMU process says it best. Where there is none, a VM has booted when all its interfaces are new.
A NIC that comes while another is plugged shares that one's time, and a VM that was already running keeps its own.
"""

from collections.abc import Iterable, Mapping

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from doorstep.agent.snapshot import VmNic
from doorstep.common.contracts import records
from doorstep.common.contracts.guards import LONG_AGO
from doorstep.common.model.switch import Interface, Switch
from doorstep.hypervisor.qemu import Process


class Boot(Struct, frozen=True, array_like=True):
    # The port's VM was plugged with this interface, whose row had this UUID.
    interface: str
    row: str
    vm: str
    at: int
    # The interface's device had this index, or 0 if that is unknown. Nova keeps the row through a rescue.
    index: int = 0
    # If the VM turns out to have been resumed or migrated, it booted at this time.
    earlier: int = LONG_AGO


class _Record(Struct, frozen=True):
    version: int
    port: str
    host_boot: str
    boot: Boot


def boot_record(port_id: str, boot: Boot, host_boot: str) -> str:
    """Return what is stored under BOOT_KEY."""
    return msgspec.json.encode(_Record(records.VERSION, port_id, host_boot, boot)).decode()


def read_boot(record: str | None, host_boot: str) -> tuple[str, Boot] | None:
    """Return a port's ID and its boot, unless the record is damaged or from before the host's own boot."""
    try:
        found = msgspec.json.decode(record or "", type=_Record)
    except msgspec.DecodeError:
        return None
    return (found.port, found.boot) if found.host_boot == host_boot else None


def after_plugs(known: Mapping[str, Boot], nics: Iterable[VmNic], switch: Switch, now: int) -> dict[str, Boot]:
    """Return the records by port ID, with one for each of these NICs whose plug was not known."""
    boots, new = {}, []
    for nic in nics:
        last = known.get(nic.port_id)
        if not (tap := switch.interfaces.get(nic.tap or "")):
            continue
        if not (last and last.vm == nic.vm and _is_same_plug(last, tap)):
            new.append((nic, tap, last.at if last and last.vm == nic.vm else LONG_AGO))
        elif tap.index != last.index and tap.index:
            boots[nic.port_id] = replace(last, index=tap.index)
    if not new:
        return {**known, **boots}
    # A record lasts as long as its interface, whatever becomes of the port meanwhile.
    kept = {key: each for key, each in known.items() if _is_same_plug(each, switch.interfaces.get(each.interface))}
    running = {each.vm: each.at for each in kept.values() if switch.interfaces[each.interface].is_open}
    arriving = {nic.vm: earlier for nic, _, earlier in new if nic.arriving}
    for nic, tap, earlier in new:
        at = running.get(nic.vm, arriving.get(nic.vm, now))
        boots[nic.port_id] = Boot(tap.name, f"{tap.uuid:x}", nic.vm, at, tap.index, running.get(nic.vm, earlier))
    return kept | boots


def corrected(boot: Boot, process: Process | None, carried: int | None) -> Boot:
    """`carried` is when the VM booted on the host that it is coming from."""
    if carried is not None and carried > boot.earlier:
        boot = replace(boot, at=max(boot.at, carried), earlier=carried)
    if process:
        at = boot.earlier if process.is_restored else process.started_at
        boot = replace(boot, at=at, earlier=at)
    return boot


def by_vm(boots: Iterable[Boot], switch: Switch) -> dict[str, int]:
    """A VM's window opened with the first of its NICs. One whose device has gone counts only if all have."""
    found: dict[str, tuple[bool, int]] = {}
    for boot in boots:
        tap = switch.interfaces.get(boot.interface)
        rank = not (tap and tap.is_open and _is_same_plug(boot, tap)), boot.at
        found[boot.vm] = min(found.get(boot.vm, rank), rank)
    return {vm: at for vm, (_, at) in found.items()}


def _is_same_plug(boot: Boot, tap: Interface | None) -> bool:
    if tap is None or f"{tap.uuid:x}" != boot.row:
        return False
    return not (tap.index and boot.index) or tap.index == boot.index
