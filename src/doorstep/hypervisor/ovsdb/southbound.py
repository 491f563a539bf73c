"""Connect to the Southbound database."""

import contextlib
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

from doorstep.common.config import credentials
from doorstep.common.config.settings import Southbound
from doorstep.common.errors import InputError
from doorstep.common.model.channels import Endpoint
from doorstep.common.model.switch import Switch
from doorstep.hypervisor.ovsdb.database import Database, use_tls
from doorstep.hypervisor.ovsdb.internals import use_resolver

BINDINGS = "Port_Binding"
COLUMNS = (
    *("logical_port", "type", "datapath", "mac", "external_ids", "parent_port", "tag"),
    *("chassis", "additional_chassis", "requested_chassis", "requested_additional_chassis"),
)


def locate(settings: Southbound, switch: Switch) -> tuple[str, Sequence[str]]:
    """Return this host's chassis name, and the servers to connect to."""
    chassis_name = switch.external_ids.get("system-id")
    remotes = settings.remotes or switch.external_ids.get("ovn-remote", "").replace(",", " ").split()
    if not chassis_name:
        raise InputError("the local OVSDB has no external_ids:system-id, which names this chassis")
    if not remotes:
        raise InputError("set [ovn] ovn_sb_connection: the local OVSDB has no external_ids:ovn-remote")
    return chassis_name, remotes


def host_names(remotes: Sequence[str]) -> list[str]:
    hosts = (remote.partition(":")[2].rpartition(":")[0] for remote in remotes if not remote.startswith("unix:"))
    return [host for host in hosts if Endpoint(host, 0).is_name]


def tls_files(settings: Southbound) -> tuple[Path, Path, Path]:
    """Check and return the key, certificate and CA for `ssl:` connections."""
    key, certificate, ca_file = settings.private_key, settings.certificate, settings.ca_file
    if not (key and certificate and ca_file):
        raise InputError("an ssl: connection needs [ovn] ovn_sb_private_key, ovn_sb_certificate and ovn_sb_ca_cert")
    credentials.certificate_and_key(certificate, key)
    credentials.authority(ca_file)
    return key, certificate, ca_file


def connect(settings: Southbound, remotes: Sequence[str], chassis_name: str) -> Database:
    if any(remote.startswith("ssl:") for remote in remotes):
        use_tls(*tls_files(settings))
    this_chassis = [["name", "==", chassis_name]]
    return Database(
        "OVN_Southbound",
        remotes,
        {
            BINDINGS: COLUMNS,
            "Chassis": ["name"],
            "Chassis_Private": ["name", "chassis", "external_ids"],
            "SB_Global": ["nb_cfg", "options"],
        },
        {
            BINDINGS: [True] if settings.monitor_all else [],
            "Chassis": this_chassis,
            "Chassis_Private": this_chassis,
        },
        settings.probe_interval,
        retry_ms=(300, 900),
    )


@contextlib.contextmanager
def visit(settings: Southbound, switch: Switch, timeout: float) -> Iterator[tuple[str, Database]]:
    """Give a command that runs once the chassis name and an open connection."""
    chassis_name, remotes = locate(settings, switch)
    use_resolver(resolve)
    with contextlib.closing(connect(settings, remotes, chassis_name)) as connection:
        connection.block_until(lambda: connection.connected, timeout)
        yield chassis_name, connection


def resolve(name: str) -> str | None:
    try:
        return str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return None
