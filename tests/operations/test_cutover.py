"""From Neutron's real agents to Doorstep and back, and `cleanup`."""

import shlex
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from doorstep.common.contracts import liveness
from doorstep.hypervisor import netns
from lab.agent import COMMAND, SECRET, write_ini
from lab.clouds.base import new_id
from lab.cutover import StockHost, Watch
from lab.deployment import Deployment
from lab.openstack.stock_agent import PROGRAMS
from lab.openstack.venvs import NEUTRON
from lab.system import has_ended, kill, processes_in, wait_until
from lab.traffic import META_DATA


def liveness_keys(cloud):
    return cloud.ovn.sbctl("get", "Chassis_Private", cloud.host.chassis, "external_ids")


def footprint(site):
    host = site.host
    return {
        "switch": sorted(host.vsctl("--bare", "--columns=name", "list", "Interface").split()),
        "records": sorted(host.vsctl("--bare", "--columns=external_ids", "list", "Port").split()),
        "flows": site.flows("br-int") if site.cloud.driver == "ovs" else None,
        "liveness": liveness_keys(site.cloud) if site.cloud.ovn else None,
        "links": sorted(line.split()[0] for line in host.run("ip", "-brief", "link").stdout.splitlines()),
        "namespaces": sorted(netns.DIRECTORY.glob("doorstep-*")),
        "processes": site.pids(),
        "state": site.state.path.exists(),
    }


def test_a_takeover_outlives_its_terminal_and_one_that_stops_halfway_is_reported(lab):
    site = StockHost(lab, "neutron-ovn-metadata-agent")
    doorstep = site.doorstep
    start = "sh", "-c", f"{COMMAND} agent --config-file {doorstep.config_file} >{lab.directory}/agent.log 2>&1 &"
    # It is hung up on, by a command that fails to stop the stock agent.
    done = doorstep.command("takeover", "--start", shlex.join(start), "--stop", "sh -c 'kill -HUP $PPID'", "--wait", 10)
    assert done.returncode == 1 and "is still running" in done.stderr

    def is_reported():
        return "stock_agent" in [each["code"] for each in doorstep.status()["troubles"]]

    wait_until(is_reported, "the trouble")
    kill(pid := doorstep.report()["pid"], signal.SIGTERM)
    wait_until(lambda: has_ended(pid), "the agent to end")
    doorstep.start()
    assert is_reported() and site.port.instance_id in site.port.guest.request(META_DATA).text
    site.stock.daemon.stop()
    wait_until(lambda: doorstep.status()["healthy"], "the trouble to pass", 60)


@pytest.mark.parametrize("program", PROGRAMS)
def test_takeover_and_rollback(lab, program):
    # While the first file exists, the stock agent is stuck between claiming a port and starting its proxy.
    gate, stuck, helper = (lab.directory / name for name in ("gate", "stuck", "root-helper"))
    waiting = f"while [ -e {gate} ]; do touch {stuck}; sleep 0.1; done"
    helper.write_text(f'case " $* " in *" haproxy "*) {waiting} ;; esac\nexec env "$@"\n')
    site = StockHost(lab, program, root_helper=f"sh {helper}")
    doorstep, [namespace] = site.doorstep, site.stock.namespaces()
    [proxy] = processes_in(namespace)

    refusal = doorstep.command("agent")
    assert refusal.returncode == 1
    assert f"{program} (process {site.stock.daemon.pid}) is serving this host" in refusal.stderr
    assert "--stop" in doorstep.command("takeover").stderr
    rehearsal = site.take_over("--dry-run")
    assert all(each in rehearsal.stdout for each in (f"would stop {program}", namespace, f"process {proxy}"))
    assert not doorstep.state_path.exists()

    doorstep.configure({"DEFAULT": {"metadata_proxy_shared_secret": "wrong"}})
    assert "refuses Doorstep's signature" in site.take_over().stderr
    assert not doorstep.state_path.exists()
    doorstep.configure({"DEFAULT": {"metadata_proxy_shared_secret": SECRET}})

    # Only after the switch does it show that OVN does not follow.
    kill(site.host.controller.pid, signal.SIGSTOP)
    failed = site.take_over()
    assert (failed.returncode, "the stock agent has its ports back" in failed.stderr) == (1, True), failed.stderr
    kill(site.host.controller.pid, signal.SIGCONT)
    wait_until(site.is_served_by_stock, "the stock agent to serve", 60)
    assert site.stock.daemon.running
    assert "stock_agent" in [each["code"] for each in doorstep.status()["troubles"]]
    assert PROGRAMS[program] in liveness_keys(site.cloud)
    disabled = lab.directory / "disabled"
    assert doorstep.command("rollback", "--stop", f"touch {disabled}").returncode == 0
    assert disabled.exists() and not any(doorstep.state_path.iterdir())

    # Its device_id is not the VM on its interface, which the stock agent does not check.
    doubtful = site.cloud.boot(site.port.network)
    site.host.vsctl("set", "Interface", doubtful.guest.tap, f"external_ids:vm-uuid={new_id()}")
    doubtful.guest.wait_served(within=60, timeout=5)
    refused = site.take_over()
    assert (refused.returncode, f"port {doubtful.id} would lose" in refused.stdout) == (1, True)
    assert not any(doorstep.state_path.iterdir())

    with Watch(site.port) as watch:
        done = site.take_over("--allow-loss")
        assert done.returncode == 0, done.stdout + done.stderr
    assert not watch.wrong
    assert not site.stock.daemon.running
    assert site.stock.namespaces() == []
    assert site.port.guest.request("/doorstep/v1/channels").text == '{"channels": []}\n'
    assert doorstep.command("status").returncode == 0
    wait_until(lambda: liveness.ID_KEY in liveness_keys(site.cloud), "Doorstep to report itself alive")
    assert doorstep.command("takeover", "--allow-loss").returncode == 0
    assert "--start" in doorstep.command("rollback").stderr
    assert "has not attached" in doorstep.command("rollback", "--start", "true", "--wait", "0").stderr

    gate.touch()
    with Watch(site.port) as watch, ThreadPoolExecutor(1) as beside:
        rolling_back = beside.submit(site.roll_back)
        try:
            wait_until(stuck.exists, "the stock agent to claim the port", 100)
            answered = len(watch.answered_at)
            wait_until(lambda: len(watch.answered_at) > answered + 20, "Doorstep to serve meanwhile", 60)
            assert not site.is_served_by_stock()
        finally:
            gate.unlink()
        done = rolling_back.result()
        assert done.returncode == 0, done.stdout + done.stderr
    assert not watch.wrong
    assert site.is_served_by_stock()
    wait_until(
        lambda: [name for name, key in PROGRAMS.items() if key in liveness_keys(site.cloud)] == [program],
        "the stock agent's keys alone",
    )


def test_takeover_clears_what_a_stopped_stock_agent_left(lab):
    site = StockHost(lab, "neutron-ovn-metadata-agent")
    site.stock.daemon.stop()
    assert "--start" in site.doorstep.command("takeover").stderr
    site.doorstep.start()
    assert "doorstep takeover" in site.doorstep.port(site.port.id)["reason"]
    assert "BROKEN  attachment" in site.doorstep.command("trace", site.port.id).stdout
    [namespace] = site.stock.namespaces()
    [proxy] = processes_in(namespace)
    site.doorstep.command("takeover", check=True)
    site.port.guest.wait_served()
    assert site.stock.namespaces() == []
    wait_until(lambda: not Path(f"/proc/{proxy}").exists(), "the stock proxy to end")


def test_an_ovn_agent_without_metadata_is_no_rival(lab):
    site = Deployment(lab, "ovn", start=False)
    config, ovn = lab.directory / "ovn-agent.ini", site.cloud.ovn
    sections = {"agent": {"extensions": "noop"}, "ovs": {"ovsdb_connection": site.host.ovsdb}}
    write_ini(config, {**sections, "ovn": {"ovn_nb_connection": ovn.nb, "ovn_sb_connection": ovn.sb}})
    other = site.host.daemon("other", NEUTRON.program("neutron-ovn-agent"), "--config-file", config, env=NEUTRON.env)
    other.wait_until(lambda: PROGRAMS["neutron-ovn-agent"] in liveness_keys(site.cloud), "it to register", 180)
    site.doorstep.start()
    assert site.boot().guest.request("/openstack").status == 200
    assert other.running


@pytest.mark.parametrize("driver", ["ovn", "ovs"])
def test_cleanup_returns_the_host_to_how_it_was(lab, driver):
    site = Deployment(lab, driver, start=False)
    port = site.cloud.boot(site.cloud.network())
    if driver == "ovn":
        rival = f'external_ids:"{liveness.OVN_AGENT_KEYS[0]}"=earlier'
        site.cloud.ovn.sbctl("set", "Chassis_Private", site.host.chassis, rival)
    site.host.vsctl("set", "Open_vSwitch", ".", "external_ids:settled=1")
    before = footprint(site)
    site.doorstep.start()
    site.wait_served(port)
    if driver == "ovn":
        wait_until(lambda: "earlier" not in liveness_keys(site.cloud), "Doorstep to report itself alive")

    elsewhere = lab.directory / "elsewhere.ini"
    write_ini(elsewhere, {"DEFAULT": {"state_path": lab.directory / "elsewhere"}})
    assert "another state_path" in site.doorstep.command("cleanup", "--config-file", elsewhere).stderr
    assert port.guest.request("/openstack").status == 200

    for _ in range(2):
        site.doorstep.command("cleanup", check=True)
        wait_until(lambda: not site.pids(), "the processes to end")
        assert footprint(site) == before
    assert site.doorstep.agent.process.wait(10) == 0
    assert port.guest.answer_or_none() is None

    site.doorstep.start()
    site.wait_served(port)
