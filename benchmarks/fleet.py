"""How long real Neutron takes to list 5,000 simulated hosts."""

import json
import time

from benchmarks.tools import Client, Table, ms
from doorstep.common.contracts import host_record
from doorstep.hypervisor.ovsdb.database import as_map
from lab.clouds.base import new_id
from lab.openstack.neutron import Neutron
from lab.ovn import OvnCentral
from lab.site import Lab
from lab.system import wait_until

HOSTS, NETWORKS, BATCH = 5000, 30, 50


def _record():
    networks = " ".join(host_record.short(new_id()) for _ in range(NETWORKS))
    ports = {"ready": 60, "pending": 0, "skipped": 0}
    return host_record.encode(host_record.HostRecord("1.0", True, {}, ports, "0" * 16, {}, {"": networks}))


def _add_chassis(lab, ovn):
    operations = []
    for name in (f"hv{number}" for number in range(HOSTS)):
        ids = as_map({host_record.HOST_KEY: _record(), host_record.ANSWER_KEY: "0"})
        rows = {
            "Encap": {"type": "geneve", "ip": name, "chassis_name": name},
            "Chassis": {"name": name, "hostname": name, "encaps": ["named-uuid", f"Encap_{name}"]},
            "Chassis_Private": {"name": name, "chassis": ["named-uuid", f"Chassis_{name}"], "external_ids": ids},
        }
        operations += [{"op": "insert", "table": k, "uuid-name": f"{k}_{name}", "row": v} for k, v in rows.items()]
    Client(lab, "OVN_Southbound", ovn.sb, {"SB_Global": ["nb_cfg"]}).transact(operations)


def _add_agents(neutron):
    columns = "id, agent_type, `binary`, topic, host, created_at, started_at, heartbeat_timestamp, configurations"
    for start in range(0, HOSTS, BATCH):
        rows = []
        for number in range(start, start + BATCH):
            report = json.dumps({"doorstep": {"running": True, "record": _record()}}).encode().hex()
            rows.append(f"(UUID(), 'Open vSwitch agent', 'ovs', 'N/A', 'hv{number}', NOW(), NOW(), NOW(), x'{report}')")
        neutron.database.sql(f"INSERT INTO agents ({columns}) VALUES {', '.join(rows)}")


def _seconds(action):
    started = time.monotonic()
    action()
    return time.monotonic() - started


def _measure(driver):
    with Lab() as lab:
        ovn = OvnCentral(lab) if driver == "ovn" else None
        if ovn:
            _add_chassis(lab, ovn)
        neutron = Neutron(lab, ovn, channels=True)
        if not ovn:
            _add_agents(neutron)

        def listed():
            return [each for each in neutron.admin.list("doorstep_host") if each["version"]]

        wait_until(lambda: len(listed()) == HOSTS, "every host to be listed", 300, interval=1)
        return sorted(_seconds(listed) for _ in range(5))


def run(_):
    table = Table((f"Listing {HOSTS:,} hosts through the API", "Median of 5", "Slowest"))
    for driver in ("ovn", "ovs"):
        times = _measure(driver)
        table.add(f"`{driver}`", ms(times[2]), ms(times[-1]))
    return table
