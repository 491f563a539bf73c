"""Remove all that Doorstep made on a host. Each step looks at what is there, so it can be run again.

Flows go before processes, so that a guest meets silence, which it retries, and never a refusal.
"""

import contextlib
import errno
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from doorstep.common.config.settings import Settings
from doorstep.common.contracts import host_record, liveness, paths, records
from doorstep.common.contracts.devices import BRIDGE, OUTER_PATCH
from doorstep.common.errors import DoorstepError, HostError, InputError
from doorstep.common.model.switch import Interface, Switch
from doorstep.hypervisor import links, stock_agent
from doorstep.hypervisor.daemons import HAPROXY, RESPONDER, Daemon, Program, end_marked
from doorstep.hypervisor.gateway import Gateway
from doorstep.hypervisor.openflow import BridgeFlows
from doorstep.hypervisor.ovsdb import bridge, southbound
from doorstep.hypervisor.ovsdb.database import Operation, edit_map, is_row
from doorstep.hypervisor.ovsdb.local import LocalDatabase
from doorstep.hypervisor.state import StateDirectory

_AGENT = Program("agent", paths.AGENT_SOCKET, list)
_SWITCH_SECONDS = 10.0
# A process that is starting holds its lock before it has a socket.
_START_SECONDS = 5.0


def clean_up(settings: Settings, say: Callable[[str], None]) -> None:
    directory = StateDirectory(settings.state_path)
    local = LocalDatabase(settings.ovsdb)
    local.connect()
    with contextlib.ExitStack() as held:
        if directory.path.is_dir():
            _require_within_reach(directory)
            _stop(_AGENT, directory, held, say)
        if not local.database.acquire(paths.AGENT_LOCK):
            raise HostError("an agent with another state_path is running here; give cleanup that agent's --config-file")
        switch = local.connect()
        _remove_steering(settings, switch, say)
        _remove_from_switch(local, switch, say)
        if directory.path.is_dir():
            # Without its file, a service that its manager restarts only waits.
            for program, file in ((HAPROXY, paths.HAPROXY_CONFIG), (RESPONDER, paths.RESPONDER_TABLE)):
                (directory.path / file).unlink(missing_ok=True)
                _stop(program, directory, held, say)
        end_marked(directory)
        _remove_devices(settings, say)
        _restore_liveness(settings, directory, switch, say)
        for folder in (directory.spare, directory.refuge, directory.usual):
            if folder.is_dir() and not folder.is_symlink():
                _remove_folder(folder)
                say(f"removed {folder}")
        for folder in (directory.spare, directory.refuge):
            with contextlib.suppress(OSError):
                folder.parent.rmdir()


def _remove_folder(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except OSError as error:
        # In a container the folder is a volume, which can only be emptied.
        if error.errno != errno.EBUSY or any(folder.iterdir()):
            raise


def _require_within_reach(directory: StateDirectory) -> None:
    """Call this before anything is changed, so that a refusal leaves guests served."""
    deadline = time.monotonic() + _START_SECONDS
    for daemon in (Daemon(program, directory) for program in (_AGENT, HAPROXY, RESPONDER)):
        while daemon.is_running() and daemon.pid() is None:
            if time.monotonic() > deadline:
                raise HostError(f"{daemon.program.name} runs where it cannot be signalled; stop its container first")
            time.sleep(0.05)


def _stop(program: Program, directory: StateDirectory, held: contextlib.ExitStack, say: Callable[[str], None]) -> None:
    """Stop the program. Its lock is then held to the end, so that nothing starts it again meanwhile."""
    daemon = Daemon(program, directory)
    if daemon.is_running():
        daemon.stop()
        say(f"stopped {program.name}")
    held.callback(os.close, directory.acquire(program.name))


def _remove_steering(settings: Settings, switch: Switch, say: Callable[[str], None]) -> None:
    steered = {each.bridge for name, each in switch.own_interfaces.items() if name.startswith(OUTER_PATCH)}
    for name in sorted(switch.bridges.keys() - {BRIDGE}):
        flows = BridgeFlows(settings.ovs_rundir, name, records.STEERING_COOKIE)
        try:
            if flows.cookies():
                flows.bundle([f"delete {flows.scope}"])
                say(f"removed Doorstep's flows from {name}")
        except HostError:
            # Someone else's bridge need not speak OpenFlow 1.3, and a stopped switch has no flows.
            if name in steered and flows.socket.exists():
                raise


def _remove_from_switch(local: LocalDatabase, switch: Switch, say: Callable[[str], None]) -> None:
    outside = [each for each in switch.own_interfaces.values() if each.bridge != BRIDGE]
    erasures = [operation for each in switch.interfaces.values() for operation in _erase_records(each)]
    for key in (records.BOOT_KEY, records.SLOTS_KEY):
        erasures += bridge.record_edits(local.database, switch, key, {})
    if operations := [*bridge.removals(switch, outside), *bridge.bridge_removal(switch), *erasures]:
        local.database.transact(operations)
        say(f"removed {BRIDGE}, Doorstep's ports on other bridges and its records from Open vSwitch")
    deadline = time.monotonic() + _SWITCH_SECONDS
    while BRIDGE in switch.bridges and links.exists(BRIDGE) and time.monotonic() < deadline:
        time.sleep(0.01)


def _erase_records(interface: Interface) -> list[Operation]:
    """Facts that Neutron's agent wrote stay: it would not write them again for a Doorstep that came back."""
    keys = [] if interface.acknowledgement is None else [records.READY_KEY]
    with contextlib.suppress(InputError):
        if records.decode_facts(interface.facts or "").origin == "local":
            keys.append(records.FACTS_KEY)
    return [edit_map("Port", is_row(interface.port_uuid), "external_ids", dict.fromkeys(keys))] if keys else []


def _remove_devices(settings: Settings, say: Callable[[str], None]) -> None:
    links.Links().keep_only({})
    gateway = Gateway(settings.state_path)
    gateway.remove()
    if gateway.namespace:
        say(f"removed namespace {gateway.namespace} and Doorstep's veth pairs")


def _restore_liveness(
    settings: Settings, directory: StateDirectory, switch: Switch, say: Callable[[str], None]
) -> None:
    saved = directory.read(paths.EARLIER_LIVENESS)
    if saved is None and not (directory.path.is_dir() and (settings.driver or switch.default_driver) == "ovn"):
        return
    earlier = _earlier_liveness(saved) if saved is not None else {}
    changes = {**earlier, **dict.fromkeys((host_record.HOST_KEY, host_record.ANSWER_KEY, records.LEAVING_KEY))}
    try:
        with southbound.visit(settings.southbound, switch, _SWITCH_SECONDS) as (chassis_name, connection):
            connection.transact([edit_map("Chassis_Private", [["name", "==", chassis_name]], "external_ids", changes)])
    except DoorstepError as error:
        if earlier:
            raise HostError(
                f"all is removed, but Neutron's liveness keys are not put back: {error}; run this again"
            ) from None
        # An agent that never reached the database must be removable too.
        say(f"the fleet view may go on listing this host as stopped: {error}")
    else:
        say("put back Neutron's liveness keys" if earlier else "removed the host's record from the fleet view")


def _earlier_liveness(saved: bytes) -> dict[str, str | None]:
    running = stock_agent.find()
    # That agent writes the very keys that Doorstep does, and they are its own again.
    if running and running.program == stock_agent.METADATA_AGENT:
        return {}
    if not running:
        with contextlib.suppress(ValueError, TypeError):
            return {key: value for key, value in dict(json.loads(saved)).items() if key in liveness.KEYS}
    return dict.fromkeys((liveness.ID_KEY, liveness.HEARTBEAT_KEY))
