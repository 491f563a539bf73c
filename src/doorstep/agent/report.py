"""What the agent knows, for `status`, `trace` and the metrics. It holds no secret or signature."""

import contextlib
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field

from doorstep import __version__
from doorstep.agent.plan.channels import Listener
from doorstep.agent.plan.guests import Guest
from doorstep.agent.plan.wiring import Attachment
from doorstep.agent.reconciler import Outcome
from doorstep.common.contracts.table import Json
from doorstep.common.contracts.troubles import Trouble
from doorstep.common.errors import HostError
from doorstep.common.health.agent_report import SAVED_REPORT
from doorstep.common.model.addresses import slot_prefix
from doorstep.common.model.ports import BridgePort, MetadataPort, Skipped
from doorstep.common.system.state import StateDirectory

LOG = logging.getLogger(__name__)
# The report is saved in a pause between changes, so that it delays no port.
_QUIET_SECONDS, _MOST_UNSAVED_SECONDS = 1.0, 30.0
# Its cost grows with the ports, and so does the time between two saves.
_REST_SECONDS_PER_PORT = 0.03


@dataclass(frozen=True, slots=True)
class Progress:
    """Replaced as a whole by the main loop, so other threads read it without a lock."""

    driver: str | None = None
    namespace: str = ""
    outcome: Outcome = field(default_factory=Outcome)
    troubles: tuple[Trouble, ...] = ()


def describe(progress: Progress) -> Json:
    plan = progress.outcome.plan
    listeners = plan.listeners if plan else ()
    guests = plan.guests.values() if plan else ()
    vlans = {each.port_id: each.vlan for guest in guests if guest.port.trunk for each in guest.port.trunk.subports}
    ports = [_served(guest, progress.outcome, listeners, vlans) for guest in guests]
    ports += [_skipped(each) for each in plan.skipped.values()] if plan else []
    return {
        "version": __version__,
        "pid": os.getpid(),
        "driver": progress.driver,
        "namespace": progress.namespace,
        "has_plan": plan is not None,
        "in_sync": progress.outcome.is_complete,
        "troubles": [asdict(trouble) for trouble in progress.troubles],
        "ports": sorted(ports, key=lambda port: str(port["port_id"])),
        "channels": [_channel(listener) for listener in listeners],
        "channels_file_sha256": plan.channels_digest if plan else None,
    }


def serve(listener: socket.socket, current: Callable[[], Progress]) -> None:
    """Whoever connects gets the report, from a thread, so that a busy loop still answers."""

    def answer_forever() -> None:
        while True:
            try:
                with listener.accept()[0] as connection:
                    connection.settimeout(5)
                    connection.sendall(json.dumps(describe(current())).encode())
            except OSError as error:
                LOG.debug("a status client left: %s", error)

    threading.Thread(target=answer_forever, name="status", daemon=True).start()


class Saver:
    """Keeps a copy of the report on disk, so that `status` and `trace` work while the agent is down."""

    def __init__(self, directory: StateDirectory) -> None:
        self._directory = directory
        self._outcome = Outcome()
        self._content: object = None
        self._changed_at = self._resting_until = 0.0
        self._unsaved_since: float | None = None

    def follow(self, progress: Progress, at_once: bool = False) -> None:
        now, outcome = time.monotonic(), progress.outcome
        if outcome is not self._outcome and (plan := outcome.plan):
            self._outcome = outcome
            content = plan.guests, plan.skipped, plan.listeners, outcome.unready, progress.namespace
            if content != self._content:
                self._changed_at, self._unsaved_since = now, self._unsaved_since or now
            self._content = content
        if self._unsaved_since is None or outcome.plan is None:
            return
        is_due = now - self._changed_at >= _QUIET_SECONDS or now - self._unsaved_since >= _MOST_UNSAVED_SECONDS
        if at_once or (is_due and now >= self._resting_until):
            self._unsaved_since, self._resting_until = None, now + _REST_SECONDS_PER_PORT * len(outcome.plan.guests)
            with contextlib.suppress(HostError):
                self._directory.write(SAVED_REPORT, json.dumps(describe(progress)).encode())


def _served(guest: Guest, outcome: Outcome, listeners: tuple[Listener, ...], vlans: Mapping[str, int]) -> Json:
    port, way_in = guest.port, guest.port.way_in
    reason = None
    if port.port_id in outcome.unready:
        reason = next((each.message for each in outcome.troubles), "waiting for Open vSwitch to add its attachment")
    elif isinstance(way_in, MetadataPort) and way_in.held_by:
        reason = f"the stock agent's interface {way_in.held_by} holds the metadata port; run `doorstep takeover`"
    return {
        "port_id": port.port_id,
        "instance_id": port.instance_id,
        "ready": reason is None,
        **({"reason": reason} if reason else {}),
        "project_id": port.project_id,
        "network_id": port.network_id,
        "interface": port.interface,
        "mac": port.mac,
        "addresses": list(port.addresses),
        "parent_port_id": port.parent_port_id,
        "vlan": vlans.get(port.port_id),
        "subports": len(port.trunk.subports) if port.trunk else 0,
        "slots": {lease.address: slot_prefix(lease.slot, lease.address) for lease in guest.leases},
        "attachment": _fields(guest.attachment),
        "flows": {
            "cookies": [f"{lease.cookie:#x}" for lease in guest.leases],
            "count": len(guest.flows),
            "steering": len(guest.steering),
        },
        "bridge_port" if isinstance(way_in, BridgePort) else "metadata_port": _fields(way_in),
        "channels": [each.channel.name for each in listeners if each.is_open_to(port)],
    }


def _fields(record: Attachment | BridgePort | MetadataPort) -> Json:
    """As `asdict`, without its deep copies, which would be most of the report's cost."""
    return {name: getattr(record, name) for name in record.__slots__}


def _skipped(port: Skipped) -> Json:
    return {
        "port_id": port.port_id,
        "instance_id": port.instance_id,
        "ready": False,
        "reason": port.reason,
        "interface": port.interface,
    }


def _channel(listener: Listener) -> Json:
    channel = listener.channel
    return {
        "name": channel.name,
        "protocol": channel.protocol,
        "port": channel.port,
        "source": "api" if listener.from_api else "file",
        "listener": listener.name,
        "backends": [{"name": str(written), "address": str(address)} for written, address in listener.servers],
    }
