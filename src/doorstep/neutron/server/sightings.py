"""Read the hosts' records from what Neutron already has: its Southbound rows, and its agents' reports."""

import datetime
import json
import time
from typing import Any

from neutron.db.models.agent import Agent
from neutron_lib import constants
from oslo_config import cfg
from oslo_utils import timeutils

from doorstep.common.contracts.host_record import ANSWER_KEY, CONFIGURATION_KEY, HOST_KEY
from doorstep.neutron import ovsdb
from doorstep.neutron.server.fleet import Sighting

# An agent answers a new nb_cfg within 5 s.
_ANSWER_SECONDS = 15


def on_ovn(driver: Any) -> list[Sighting]:
    southbound, root = driver.sb_ovn, driver.nb_ovn.nb_global
    # Neutron does not follow SB_Global.nb_cfg, but ovn-northd records here what it put there, and when.
    asked, is_answer_due = root.sb_cfg, time.time() - root.sb_cfg_timestamp / 1000 > _ANSWER_SECONDS
    # A host may hear of a newer number before this worker does.
    answers = {str(number) for number in range(asked if is_answer_due else asked - 1, asked + 3)}

    def read() -> list[Sighting]:
        found = []
        for row in southbound.tables["Chassis_Private"].rows.values():
            ids, host = row.external_ids, next((chassis.hostname for chassis in row.chassis), None) or row.name
            found.append(Sighting(host, "ovn", ids.get(ANSWER_KEY) in answers, ids.get(HOST_KEY)))
        return found

    sightings: list[Sighting] = ovsdb.transact(southbound, read)
    # Listing agents does the same, and Neutron limits how often. The next reader sees who did not answer.
    driver.ping_all_chassis()
    return sightings


def on_ovs(context: Any) -> list[Sighting]:
    """The caller must be in a transaction."""
    recently = timeutils.utcnow() - datetime.timedelta(seconds=cfg.CONF.agent_down_time)
    rows = context.session.query(Agent.host, Agent.heartbeat_timestamp, Agent.configurations)
    found = []
    for host, heard_at, configurations in rows.filter(Agent.agent_type == constants.AGENT_TYPE_OVS):
        try:
            entry = json.loads(configurations).get(CONFIGURATION_KEY)
            is_running = entry is not None and entry.get("running") is True and heard_at >= recently
            record = None if entry is None else entry.get("record", False)
            found.append(Sighting(host, "ovs", is_running, record))
        except (ValueError, AttributeError, RecursionError):
            found.append(Sighting(host, "ovs", False, False))
    return found
