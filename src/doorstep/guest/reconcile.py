"""One pass applies the plan to the interfaces, and records the addresses that it set."""

import argparse
import contextlib
import fcntl
import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Dict, List, Sequence, Set

from doorstep.guest.dhcp import request_lease
from doorstep.guest.documents import Trunk
from doorstep.guest.interfaces import Interface, read_foreign_interfaces, read_interfaces
from doorstep.guest.networkd import hide_from_networkd
from doorstep.guest.placement import Placement, Vlan, is_plain_name, place
from doorstep.guest.plan import address_changes, corrections, creation, protected_networks
from doorstep.guest.system import Failure, first_match, read_text, run, say, write_if_changed

STATE_FOLDER = "/run/doorstep-guest"
STATE_FILE = STATE_FOLDER + "/state.json"
STATE_VERSION = 1
DHCP_AT_ONCE = 32


class State:
    """The state lists this tool's addresses and leases. Like the interfaces, it lasts until a reboot."""

    def __init__(self) -> None:
        self.addresses: Dict[str, List[str]] = {}
        self.leases: Dict[str, Dict[str, Any]] = {}
        content = read_text(STATE_FILE)
        if content is None:
            return
        try:
            stored = json.loads(content)
            if stored["version"] != STATE_VERSION:
                raise ValueError
            self.addresses, self.leases = dict(stored["addresses"]), dict(stored["leases"])
        except (ValueError, KeyError, TypeError):
            raise Failure(f"{STATE_FILE} is damaged or from another version; delete it") from None

    def save(self) -> None:
        stored = {"version": STATE_VERSION, "addresses": self.addresses, "leases": self.leases}
        write_if_changed(STATE_FILE, json.dumps(stored, sort_keys=True))


def set_kernel_options(name: str) -> None:
    # A router advertisement would bring a default route. Without promotion, deleting an old
    # address would take others in its subnet with it.
    for path, value in ((f"ipv6/conf/{name}/accept_ra", "0"), (f"ipv4/conf/{name}/promote_secondaries", "1")):
        with contextlib.suppress(FileNotFoundError), open("/proc/sys/net/" + path, "w") as file:
            file.write(value)


def name_is_taken(name: str) -> bool:
    with contextlib.suppress(OSError):
        return socket.if_nametoindex(name) > 0
    return False


def current_placement(
    trunks: Sequence[Trunk], interfaces: Sequence[Interface], options: argparse.Namespace
) -> Placement:
    elsewhere = read_foreign_interfaces(interfaces) if any(trunk.subports for trunk in trunks) else []
    return place(trunks, interfaces, dict(options.parent), options.exclude, elsewhere)


class Reconciler:
    """After `apply`, the problems say what could not be done, and the notes what was adopted or left alone."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._mode, self._dry_run = options, options.addresses, options.dry_run
        self._state = State()
        self._failed: Set[str] = set()
        self.problems: List[str] = []
        self.notes: List[str] = []
        self.changed = False

    def apply(self, trunks: Sequence[Trunk]) -> None:
        interfaces = read_interfaces()
        placement = current_placement(trunks, interfaces, self._options)
        self.problems += placement.problems
        self.notes += placement.notes()
        vlans, unwanted = [vlan for vlan in placement.vlans if not vlan.left_because], placement.unwanted
        self._apply_interfaces(interfaces, vlans, [each.name for each in unwanted if each.made_for])
        if self.changed and not self._dry_run:
            interfaces = read_interfaces()
        vlans = [vlan for vlan in vlans if vlan.name not in self._failed]
        released = [each.name for each in unwanted if not each.made_for]
        # An address on a member of a bridge or bond is dead, but its route would still take the master's traffic.
        released += [v.name for v in placement.vlans if v.existing and v.existing.master and is_plain_name(v.name)]
        self._apply_addresses(interfaces, {**{name: [] for name in released}, **self._wanted_addresses(vlans)})

    def _apply_interfaces(self, interfaces: Sequence[Interface], vlans: Sequence[Vlan], doomed: Sequence[str]) -> None:
        new = {vlan.name: creation(vlan) for vlan in vlans if not vlan.existing}
        ours = {each.name for each in interfaces if each.made_for and is_plain_name(each.name)}.union(new)
        self._execute({name: [f"link del dev {name}"] for name in doomed})
        if not self._dry_run:
            hide_from_networkd(list(ours.difference(doomed)), list(new))
        parents = {vlan.parent.name for vlan in vlans if not vlan.parent.up}
        self._execute({name: [f"link set dev {name} up"] for name in parents})
        self._execute(new)
        vlans = [vlan for vlan in vlans if vlan.name not in self._failed]
        for vlan in vlans:
            if vlan.name in ours and not (vlan.existing and vlan.existing.up) and not self._dry_run:
                set_kernel_options(vlan.name)
        self._execute({vlan.name: corrections(vlan) for vlan in vlans})

    def _wanted_addresses(self, vlans: Sequence[Vlan]) -> Dict[str, List[str]]:
        """Return the addresses for each interface. If they are unknown it is left out, and keeps those it has."""
        if self._mode == "none":
            return {vlan.name: [] for vlan in vlans}
        wanted = {vlan.name: vlan.subport.cidrs for vlan in vlans if vlan.subport.cidrs is not None}
        if self._mode == "static":
            return wanted
        # Whatever made the other VLANs may run its own DHCP client on them.
        ours = [vlan for vlan in vlans if not vlan.existing or vlan.existing.made_for]
        asking = [v for v in ours if v.subport.cidrs is None or any("." in cidr for cidr in v.subport.cidrs)]
        self._renew_leases(asking)
        wanted = {vlan.name: [cidr for cidr in vlan.subport.cidrs or [] if ":" in cidr] for vlan in ours}
        for name, lease in self._state.leases.items():
            wanted[name].append(lease["cidr"])
        return wanted

    def _renew_leases(self, vlans: Sequence[Vlan]) -> None:
        now = time.monotonic()
        # A lease belongs to the subport as it was when it was asked for.
        holders = {v.name: json.dumps([v.subport.port_id, v.subport.mac, v.subport.cidrs]) for v in vlans}
        leases = {name: old for name, old in self._state.leases.items() if old["holder"] == holders.get(name)}
        self._state.leases = leases
        due = [name for name in holders if name not in leases or leases[name]["renew_at"] <= now]
        if self._dry_run:
            for name in due:
                self.changed = True
                say(f"# ask DHCP for an address on {name}")
            return
        with ThreadPoolExecutor(DHCP_AT_ONCE) as pool:
            answers = list(pool.map(request_lease, due))
        for name, lease in zip(due, answers):
            if lease:
                leases[name] = {"holder": holders[name], "cidr": lease.cidr, "renew_at": now + lease.seconds / 2}
            else:
                # An old lease stays: Neutron gives a port's address to no other.
                self.problems.append(f"{name}: no DHCP lease; is DHCP enabled on the subport's subnet?")

    def _apply_addresses(self, interfaces: Sequence[Interface], wanted: Dict[str, List[str]]) -> None:
        present = {each.name: each.cidrs for each in interfaces}
        # The state uses indexes, because a new interface may take an old one's name.
        keys = {each.name: str(each.ifindex) for each in interfaces}
        recorded = self._state.addresses
        ours = {name: [c for c in recorded.get(keys[name], []) if c in present[name]] for name in present}
        protected = protected_networks(interfaces)
        changes = {}
        for name, cidrs in wanted.items():
            has, own = present.get(name, []), ours.get(name, [])
            changes[name] = address_changes(name, has, own, cidrs, protected)
            ours[name] = own + [cidr for cidr in cidrs if cidr not in has]
        if not self._dry_run:
            # The record comes first, so that a crash leaves no address that nobody owns.
            self._state.addresses = {keys[name]: ours[name] for name in keys if ours[name]}
            self._state.save()
        self._execute(changes)

    def _execute(self, commands: Dict[str, List[str]]) -> None:
        """Run each interface's commands in one `ip` process. A failure skips the rest of that interface's."""
        pending = [(name, line) for name, lines in commands.items() for line in lines]
        while pending:
            status, errors = 0, ""
            if not self._dry_run:
                status, _, errors = run(["ip", "-batch", "-"], "".join(line + "\n" for _, line in pending))
            done = int(first_match(r"Command failed -:(\d+)", errors) or 1) - 1 if status else len(pending)
            for _, line in pending[:done]:
                self.changed = True
                say("ip " + line)
            if not status:
                return
            failed, line = pending[done]
            cause = " ".join(errors.split("Command failed")[0].split())
            if "Unknown device type" in cause:
                raise Failure("this kernel has no VLAN support: install or load the 8021q module")
            if line.startswith("link add ") and "exists" in cause and not name_is_taken(failed):
                # The VLAN is in a namespace that the tool cannot enter, or was made there a moment ago.
                self.notes.append(f"{failed} not made: that VLAN is in another network namespace")
            else:
                self.problems.append(f"ip {line}: {cause}")
            self._failed.add(failed)
            pending = [(name, line) for name, line in pending[done:] if name != failed]


def reconcile(trunks: Sequence[Trunk], options: argparse.Namespace) -> Reconciler:
    with contextlib.ExitStack() as stack:
        if not options.dry_run:
            os.makedirs(STATE_FOLDER, exist_ok=True)
            # The lock is private, or any user could stall the tool by holding it.
            lock = os.open(STATE_FOLDER + "/lock", os.O_CREAT | os.O_WRONLY, 0o600)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
        reconciler = Reconciler(options)
        reconciler.apply(trunks)
        return reconciler
