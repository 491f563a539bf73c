"""Decide when each VM's boot window opened. No I/O.

A rebuild or a hard reboot plugs all of a VM's interfaces anew, and the switch then has new rows for them. A NIC that
comes while another is plugged shares that one's window, and a port that comes by live migration gets none.
"""

from collections.abc import Iterable, Mapping

import msgspec
from msgspec import Struct

from doorstep.agent.snapshot import Port
from doorstep.common.contracts import records
from doorstep.common.model.switch import Interface, Switch


class Boot(Struct, frozen=True, array_like=True):
    # The port's VM was plugged with this interface, whose row had this UUID.
    interface: str
    row: str
    vm: str
    # This is a Unix time, or 0 for a VM that was already running when it came.
    at: int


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


def new_boots(known: Mapping[str, Boot], ports: Iterable[Port], switch: Switch, now: int) -> dict[str, Boot]:
    """Return a record for each of these ports whose plug is not known yet, by port ID."""
    new = [port for port in ports if port.tap and not port.parent_port_id and not _is_known(port, known)]
    if not new:
        return {}
    vms = set(map(_vm_of, new))
    siblings = [each for each in known.values() if each.vm in vms]
    opened = {each.vm: each.at for each in siblings if (found := _interface_of(each, switch)) and found.is_open}
    opened = dict.fromkeys(vms, now) | {_vm_of(port): 0 for port in new if port.arriving} | opened
    return {port.port_id: _boot(port, opened[_vm_of(port)]) for port in new}


def still_plugged(known: Mapping[str, Boot], switch: Switch) -> dict[str, Boot]:
    """A record lasts as long as its interface, so a port that is skipped for a while gets no new window."""
    return {port_id: each for port_id, each in known.items() if _interface_of(each, switch)}


def _interface_of(boot: Boot, switch: Switch) -> Interface | None:
    found = switch.interfaces.get(boot.interface)
    return found if found and f"{found.uuid:x}" == boot.row else None


def _vm_of(port: Port) -> str:
    """A tenant can name any instance on a port, but not in another's project."""
    return f"{port.project_id} {port.instance_id}"


def _boot(port: Port, at: int) -> Boot:
    return Boot(port.tap or "", f"{port.tap_row:x}", _vm_of(port), at)


def _is_known(port: Port, known: Mapping[str, Boot]) -> bool:
    return (last := known.get(port.port_id)) is not None and last == _boot(port, last.at)
