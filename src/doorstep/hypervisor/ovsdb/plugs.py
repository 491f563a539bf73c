"""Follow which interfaces are plugged into the local switch, and nothing else."""

import socket
from collections.abc import Set
from pathlib import Path

from doorstep.common.model.switch import plug, vm_id_in
from doorstep.hypervisor.ovsdb.database import Database

# A server that is stopping still listens for a moment, so the caller must soon be able to look again.
_CONNECT_SECONDS = 0.1


class PlugWatch:
    def __init__(self, remote: str, rundir: Path) -> None:
        self._database = Database("Open_vSwitch", [remote], {"Interface": ["ofport", "external_ids"]})
        # A server that is not reached by its usual remote may well be taking plugs on its own socket.
        self._remotes = {remote, f"unix:{rundir / 'db.sock'}"}
        self._plugs: dict[int, list[str]] = {}
        self._plugged: Set[str] = frozenset()
        self._may_lag = True

    def plugged(self, is_recent: bool) -> Set[str]:
        """Return the plugs as they are now, or raise HostError. `is_recent` says that they were just known."""
        database = self._database
        database.run()
        self._may_lag |= self._take_changes() or not is_recent
        if not database.connected:
            # While the server is down, nothing can be plugged.
            if is_recent and not any(map(_may_listen, self._remotes)):
                return self._plugged
            self._may_lag = True
            database.block_until(lambda: database.connected, _CONNECT_SECONDS)
        if self._may_lag:
            # The server holds updates back from a client that lags, but sends them all before it answers.
            database.transact([])
            self._take_changes()
            self._may_lag = False
        return self._plugged

    def _take_changes(self) -> bool:
        changes = self._database.take_changes()
        for table, key in changes:
            if row := self._database.rows[table].get(key):
                ids = row["external_ids"]
                # A guest that was planned before the switch had numbered its interface is still the same guest.
                self._plugs[key] = [
                    plug(key, each, ids.get("iface-id"), vm_id_in(ids)) for each in (row["ofport"], None)
                ]
            else:
                self._plugs.pop(key, None)
        if changes:
            self._plugged = frozenset(each for forms in self._plugs.values() for each in forms)
        return bool(changes)


def _may_listen(remote: str) -> bool:
    kind, _, address = remote.partition(":")
    try:
        if kind == "unix":
            with socket.socket(socket.AF_UNIX) as connection:
                connection.setblocking(False)
                connection.connect(address)
        else:
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), 0.1).close()
    except OSError as error:
        return not isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return True
