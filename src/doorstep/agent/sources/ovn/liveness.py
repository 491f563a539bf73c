"""Shows this host in Neutron's agent list, by the keys that the stock metadata agent writes."""

import contextlib
import json
import random
import time
import uuid

from doorstep.common.contracts import paths
from doorstep.common.contracts.liveness import BRIDGE_KEY, DEAD, HEARTBEAT_KEY, ID_KEY, KEYS, OVN_AGENT_KEYS
from doorstep.common.errors import HostError
from doorstep.common.ovsdb.database import Database, edit_map, is_row
from doorstep.common.system.state import StateDirectory

_CHASSIS_NAMESPACE = uuid.UUID("d34bf9f6-da32-4871-9af8-15a4626b41ab")
# Every host sees nb_cfg change in the same instant, and must not answer in it.
_MOST_JITTER_SECONDS = 5.0
_RETRY_SECONDS = 5.0
_LAST_WORD_SECONDS = 1.0
_NEVER = {"nb_cfg_timestamp": 0}


def agent_id(chassis_name: str) -> str:
    try:
        chassis = uuid.UUID(chassis_name)
    except ValueError:
        chassis = uuid.uuid5(_CHASSIS_NAMESPACE, chassis_name)
    return str(uuid.uuid5(chassis, "metadata_agent"))


class Liveness:
    def __init__(self, database: Database, directory: StateDirectory, chassis_name: str) -> None:
        self._database, self._directory = database, directory
        self._agent_id = agent_id(chassis_name)
        self._due: float | None = None
        self._registered = False

    def beat(self, bridge: str, healthy: bool, at_once: bool) -> None:
        """Have Neutron list the agent as alive exactly while the host is healthy."""
        rows = self._database.rows
        if not (self._database.connected and rows["Chassis_Private"] and rows["SB_Global"]):
            return
        [(key, chassis), *_], [root, *_] = rows["Chassis_Private"].items(), rows["SB_Global"].values()
        present = chassis["external_ids"]
        heartbeat = str(root["nb_cfg"]) if healthy else DEAD
        wanted: dict[str, str | None] = {ID_KEY: self._agent_id, BRIDGE_KEY: bridge, HEARTBEAT_KEY: heartbeat}
        if not self._registered:
            wanted |= dict.fromkeys(OVN_AGENT_KEYS)
        if all(present.get(name) == value for name, value in wanted.items()):
            self._due, self._registered = None, True
            return
        now = time.monotonic()
        if self._due is None:
            self._due = now + (random.uniform(0, _MOST_JITTER_SECONDS) if self._registered else 0)
        if at_once or now >= self._due:
            self._due = now + _RETRY_SECONDS
            self._remember(present)
            edits = [edit_map("Chassis_Private", is_row(key), "external_ids", wanted)]
            if not healthy:
                # Neutron would wait until this time is agent_down_time old. ovn-controller sets it at the next nb_cfg.
                edits.append({"op": "update", "table": "Chassis_Private", "where": is_row(key), "row": _NEVER})
            if at_once:
                with contextlib.suppress(HostError):
                    self._database.transact(edits, _LAST_WORD_SECONDS)
            else:
                self._database.submit(edits, self._written)

    def _written(self, results: object) -> None:
        if results is not None:
            self._due, self._registered = None, True

    def _remember(self, present: dict[str, str]) -> None:
        """Save the keys as they are, so that `doorstep cleanup` can put them back."""
        if not (self._directory.path / paths.EARLIER_LIVENESS).exists():
            with contextlib.suppress(HostError):
                earlier = json.dumps({name: present.get(name) for name in KEYS})
                self._directory.write(paths.EARLIER_LIVENESS, earlier.encode(), durable=True)
