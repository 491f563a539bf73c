"""Turn what the agent knows into its report, serve that, and save it."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from doorstep import __version__
from doorstep.agent.plan.host import Plan
from doorstep.agent.plan.ports import PortPlan
from doorstep.agent.reconciler import Outcome
from doorstep.agent.snapshot import Listener, Skipped
from doorstep.common.config.settings import Settings
from doorstep.common.contracts import paths
from doorstep.common.contracts.certificates import Certificate
from doorstep.common.contracts.devices import BridgePort, MetadataPort
from doorstep.common.contracts.grants import by_listener
from doorstep.common.contracts.report import Backend, ChannelReport, FlowSummary, PlannedPort, Report, SkippedPort
from doorstep.common.contracts.troubles import Trouble
from doorstep.common.errors import HostError
from doorstep.common.model.addresses import slot_prefix
from doorstep.common.model.switch import Switch
from doorstep.hypervisor.state import StateDirectory

LOG = logging.getLogger(__name__)
# The report is saved in a pause between changes, so that it delays no port.
_QUIET_SECONDS, _MOST_UNSAVED_SECONDS = 1.0, 30.0
# Its cost grows with the ports, and so does the time between two saves.
_REST_SECONDS_PER_PORT = 0.03


class Progress(Struct, frozen=True):
    """The main loop replaces this as a whole, so other threads read it without a lock."""

    settings: Settings
    driver: str | None = None
    namespace: str = ""
    outcome: Outcome = Outcome()
    troubles: tuple[Trouble, ...] = ()
    # The agent has started each daemon, and reloaded HAProxy, this often.
    starts: tuple[tuple[str, int], ...] = ()
    reloads: int = 0
    # The plan was made for this switch, and this record of the API's channels.
    switch: Switch | None = None
    api_channels: str | None = None
    unserved: tuple[Skipped, ...] = ()
    # Each resource that the agent hands out was at its limit this often.
    limited: tuple[tuple[str, int], ...] = ()
    old_workers: int = 0
    certificates: tuple[Certificate, ...] = ()


def describe(progress: Progress) -> Report:
    outcome, plan = progress.outcome, progress.outcome.plan
    grants, listeners = (by_listener(plan.table.grants), plan.services.listeners) if plan else ({}, ())
    return Report(
        version=__version__,
        pid=os.getpid(),
        driver=progress.driver,
        namespace=progress.namespace,
        has_plan=plan is not None,
        in_sync=outcome.is_complete,
        troubles=progress.troubles,
        ports=_ports(plan, progress) if plan else (),
        channels=tuple(_channel(each, grants.get(each.name, ())) for each in listeners),
        channels_file_sha256=plan.services.channels_digest if plan else None,
        certificates=progress.certificates,
    )


def serve(listener: socket.socket, current: Callable[[], Progress]) -> None:
    """Give the report to whoever connects, from a thread, so that a busy loop still answers."""

    def answer_forever() -> None:
        while True:
            try:
                with listener.accept()[0] as connection:
                    connection.settimeout(5)
                    connection.sendall(describe(current()).encode())
            except OSError as error:
                LOG.debug("a status client left: %s", error)

    threading.Thread(target=answer_forever, name="status", daemon=True).start()


class Saver:
    """This keeps a copy of the report on disk, so that `status` and `trace` work while the agent is down."""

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
            content = plan.ports, plan.skipped, plan.services.listeners, outcome.unready, progress.namespace
            if content != self._content:
                self._changed_at, self._unsaved_since = now, self._unsaved_since or now
            self._content = content
        if self._unsaved_since is None or outcome.plan is None:
            return
        is_due = now - self._changed_at >= _QUIET_SECONDS or now - self._unsaved_since >= _MOST_UNSAVED_SECONDS
        if at_once or (is_due and now >= self._resting_until):
            self._unsaved_since, self._resting_until = None, now + _REST_SECONDS_PER_PORT * len(outcome.plan.ports)
            with contextlib.suppress(HostError):
                self._directory.write(paths.SAVED_REPORT, describe(progress).encode())


def _ports(plan: Plan, progress: Progress) -> tuple[PlannedPort | SkippedPort, ...]:
    trunks = [each.port.trunk for each in plan.ports.values() if each.port.trunk]
    vlans = {subport.port_id: subport.vlan for trunk in trunks for subport in trunk.subports}
    ports: list[PlannedPort | SkippedPort] = [_planned(each, progress, vlans) for each in plan.ports.values()]
    skipped = {**{each.port_id: each for each in progress.unserved if each.port_id not in plan.ports}, **plan.skipped}
    ports += [
        SkippedPort(port_id=each.port_id, instance_id=each.instance_id, reason=each.reason, interface=each.interface)
        for each in skipped.values()
    ]
    return tuple(sorted(ports, key=lambda port: port.port_id))


def _planned(planned: PortPlan, progress: Progress, vlans: Mapping[str, int]) -> PlannedPort:
    port, ingress = planned.port, planned.port.ingress
    outcome, reason = progress.outcome, None
    if port.port_id in outcome.unready:
        reason = next((each.message for each in outcome.troubles), "waiting for Open vSwitch to add its attachment")
    elif isinstance(ingress, MetadataPort) and ingress.held_by:
        reason = f"the stock agent's interface {ingress.held_by} holds the metadata port; run `doorstep takeover`"
    cookies = tuple(f"{slot.cookie:#x}" for slot in planned.slots)
    return PlannedPort(
        **port.identity_fields(),
        ready=reason is None,
        reason=reason,
        interface=port.interface,
        mac=port.mac,
        addresses=port.addresses,
        parent_port_id=port.parent_port_id,
        vlan=vlans.get(port.port_id),
        subports=len(port.trunk.subports) if port.trunk else 0,
        slots={slot.address: slot_prefix(slot.number, slot.address) for slot in planned.slots},
        attachment=planned.attachment,
        flows=FlowSummary(cookies, len(planned.flows), len(planned.steering)),
        bridge_port=ingress if isinstance(ingress, BridgePort) else None,
        metadata_port=ingress if isinstance(ingress, MetadataPort) else None,
        omissions=port.omissions,
        metadata_policy=planned.policy,
        ovn_ofports=_ofports(planned, progress.switch) if isinstance(ingress, MetadataPort) and progress.switch else (),
    )


def _ofports(planned: PortPlan, switch: Switch) -> tuple[int, ...]:
    """A dead interface has no flows and needs none. A subport's way in is its parent's."""
    port = planned.port
    guest = switch.interfaces.get(port.interface or "")
    if (port.interface or port.parent_port_id) and not (guest and guest.is_open):
        return ()
    ends = guest, switch.own_interfaces.get(planned.attachment.outer)
    return tuple(each.ofport for each in ends if each and each.is_open and each.ofport)


def _channel(listener: Listener, grants: Iterable[str]) -> ChannelReport:
    channel, source = listener.channel, "api" if listener.from_api else "file"
    backends = tuple(Backend(str(address), str(written)) for written, address in listener.servers)
    names = tuple(each.host for each in channel.backends if each.is_name)
    shown = channel.name, channel.protocol, channel.port, source
    more = channel.last_port, channel.names, channel.announces, channel.callers
    return ChannelReport(*shown, listener.name, backends, names, frozenset(grants), *more)
