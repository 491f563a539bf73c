"""Run `doorstep proxy` and `doorstep responder`."""

import argparse
import time

from doorstep.cli import output
from doorstep.common.config.loader import ConfigSource
from doorstep.common.config.settings import Settings
from doorstep.common.contracts import paths
from doorstep.common.errors import HostError, InputError
from doorstep.hypervisor import drain, gateway
from doorstep.hypervisor.daemons import HAPROXY, RESPONDER, Daemon, Program
from doorstep.hypervisor.haproxy_master import Master
from doorstep.hypervisor.state import StateDirectory

_POLL_SECONDS = 0.05


def proxy(source: ConfigSource, arguments: argparse.Namespace) -> int:
    return _stop_proxy(source) if arguments.stop else _become(source, HAPROXY, paths.HAPROXY_CONFIG)


def responder(source: ConfigSource, _: argparse.Namespace) -> int:
    return _become(source, RESPONDER, paths.RESPONDER_TABLE)


def _load(source: ConfigSource, program: Program) -> Settings:
    settings = source.load()
    if settings.manage_services:
        raise InputError(f"the agent starts {program.name} itself; set [doorstep] manage_services = false")
    return settings


def _stop_proxy(source: ConfigSource) -> int:
    settings = _load(source, HAPROXY)
    directory = StateDirectory(settings.state_path)
    daemon = Daemon(HAPROXY, directory)
    if not (directory.path.is_dir() and daemon.is_running()):
        return 0
    processes = Master(directory).processes()
    if daemon.pid() != processes.master:
        raise HostError("HAProxy runs in another container; run this there")
    try:
        if processes.current and (namespace := gateway.Gateway(settings.state_path).namespace):
            drain.silence_listeners(processes.current)
            drain.wait_for_handshakes(namespace)
    finally:
        daemon.stop(gently=True)
    return 0


def _become(source: ConfigSource, program: Program, file: str) -> int:
    settings = _load(source, program)
    program.command()
    directory = StateDirectory(settings.state_path)

    def is_prepared() -> bool:
        # After a reboot the file is there, but names a namespace that has gone.
        namespace = gateway.Gateway(settings.state_path).namespace
        return bool(namespace) and namespace.encode() in (directory.read(file) or b"")

    if not is_prepared():
        output.warn(f"waiting for the agent to write {directory.path / file} and make its namespace")
        while not is_prepared():
            time.sleep(_POLL_SECONDS)
    Daemon(program, directory).become()
    return 0
