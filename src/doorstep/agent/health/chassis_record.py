"""Show this host in the fleet view, and in Neutron's agent list by the keys that the stock metadata agent writes."""

import contextlib
import functools
import json
import random
import time
import uuid

from doorstep.common.contracts import paths
from doorstep.common.contracts.host_record import ANSWER_KEY, HOST_KEY, STOPPED
from doorstep.common.contracts.liveness import BRIDGE_KEY, DEAD, HEARTBEAT_KEY, ID_KEY, KEYS, OVN_AGENT_KEYS
from doorstep.common.errors import HostError
from doorstep.common.model.switch import Switch
from doorstep.hypervisor.ovsdb.database import Database, edit_map, is_row
from doorstep.hypervisor.state import StateDirectory

_CHASSIS_NAMESPACE = uuid.UUID("d34bf9f6-da32-4871-9af8-15a4626b41ab")
# Every host sees nb_cfg change in the same instant, and must not answer in it.
_MOST_JITTER_SECONDS = 5.0
_RETRY_SECONDS = 5.0
_LAST_WORD_SECONDS = 1.0
_NEVER = {"nb_cfg_timestamp": 0}


@functools.cache
def agent_id(chassis_name: str) -> str:
    try:
        chassis = uuid.UUID(chassis_name)
    except ValueError:
        chassis = uuid.uuid5(_CHASSIS_NAMESPACE, chassis_name)
    return str(uuid.uuid5(chassis, "metadata_agent"))


class ChassisRecord:
    def __init__(self, directory: StateDirectory) -> None:
        self._directory = directory
        self._due: float | None = None
        self._registered = False

    def write(self, database: Database, record: str, alive: bool | None, stopping: bool, switch: Switch) -> None:
        """Keep the host's record current, and have Neutron list the agent as `alive`, unless that is None."""
        rows, bridge = database.rows, switch.integration_bridge
        own = [
            each for each in rows["Chassis_Private"].items() if each[1]["name"] == switch.external_ids.get("system-id")
        ]
        if not (database.connected and own and rows["SB_Global"]):
            return
        [(key, chassis)], [root, *_] = own, rows["SB_Global"].values()
        present, nb_cfg = chassis["external_ids"], str(root["nb_cfg"])
        wanted: dict[str, str | None] = {HOST_KEY: record, ANSWER_KEY: STOPPED if stopping else nb_cfg}
        if alive is not None:
            wanted |= {ID_KEY: agent_id(chassis["name"]), BRIDGE_KEY: bridge, HEARTBEAT_KEY: nb_cfg if alive else DEAD}
            if not self._registered:
                wanted |= dict.fromkeys(OVN_AGENT_KEYS)
        if all(present.get(name) == value for name, value in wanted.items()):
            self._due, self._registered = None, alive is not None
            return
        now = time.monotonic()
        if self._due is None:
            is_news_to_all = present.get(ANSWER_KEY, STOPPED) != STOPPED
            self._due = now + (random.uniform(0, _MOST_JITTER_SECONDS) if is_news_to_all else 0)
        if stopping or now >= self._due:
            self._due = now + _RETRY_SECONDS
            edits = [edit_map("Chassis_Private", is_row(key), "external_ids", wanted)]
            if alive is not None:
                self._remember(present)
            if alive is False and present.get(HEARTBEAT_KEY) != DEAD:
                # Neutron would wait until this time is agent_down_time old. ovn-controller sets it at the next nb_cfg.
                edits.append({"op": "update", "table": "Chassis_Private", "where": is_row(key), "row": _NEVER})
            if stopping:
                with contextlib.suppress(HostError):
                    database.transact(edits, _LAST_WORD_SECONDS)
            else:
                database.submit(edits, self._written)

    def _written(self, results: object) -> None:
        if results is not None:
            self._due = None

    def _remember(self, present: dict[str, str]) -> None:
        """Save the keys as they are, so that `doorstep cleanup` can put them back."""
        if not self._directory.locate(paths.EARLIER_LIVENESS).exists():
            with contextlib.suppress(HostError):
                earlier = json.dumps({name: present.get(name) for name in KEYS})
                self._directory.write(paths.EARLIER_LIVENESS, earlier.encode(), durable=True)
