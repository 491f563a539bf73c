"""A fault that passes decides nothing, and one that lasts is named."""

import contextlib
import os
import select
import shutil
import signal
import socket
import threading

from lab.backends import Echo
from lab.deployment import Deployment, channels_toml
from lab.pki import Authority
from lab.system import has_ended, inside, kill, run, wait_until
from lab.traffic import Poller
from tests.system.support import echoes, is_silent, reaches, wait_reaches, who


def echo_on(site, *numbers):
    return {f"c{n}": {"protocol": "tcp", "port": n, "backends": [Echo(site.lab)], "networks": ["*"]} for n in numbers}


def test_a_port_whose_flows_the_switch_refuses_is_skipped_and_the_others_are_served(lab, driver):
    site = Deployment(lab, driver)
    known = site.boot()
    # The table has room for two more ports like the first, but not for one with many addresses.
    limit = f"flow_limit={3 * len(site.flows())}", "overflow_policy=refuse"
    site.host.vsctl(
        "--", "--id=@t", "create", "Flow_Table", *limit, "--", "set", "Bridge", "br-doorstep", "flow_tables:0=@t"
    )
    site.doorstep.stop()
    large = site.cloud.boot(known.network, cidrs=[f"10.0.0.{number}/24" for number in range(100, 160)])
    small = site.cloud.boot(known.network)
    site.doorstep.start()
    site.wait_skipped(large, "the switch refuses its flows: OFPFMFC_TABLE_FULL")
    for port in (known, small, site.boot(known.network)):
        assert port.instance_id in port.guest.wait_served().text
    assert is_silent(large.guest) and "the switch refuses its flows" in site.doorstep.agent.output()
    large.cidrs = large.cidrs[:1]
    site.cloud.destroy(small)
    site.cloud.save(large)
    site.wait_served(large)


def test_an_ipv6_address_that_python_writes_with_dots_is_served(site):
    port = site.boot(site.cloud.network("10.0.0.0/24", "::ffff:10.0.0.0/120"))
    assert who(port.guest) == port.instance_id and len(site.port_report(port)["slots"]) == 3
    assert site.doorstep.command("trace", port.id).returncode == 0


def test_a_daemon_that_will_not_start_is_reported_with_its_last_words(lab):
    site = Deployment(lab, "ovs", start=False)
    broken = lab.folder("broken")
    (broken / "uvloop.py").write_text("raise ImportError('libuv is missing')\n")
    site.doorstep.start(wait=False, env={"PYTHONPATH": str(broken)})
    words = "responder does not start: ImportError: libuv is missing"
    wait_until(
        lambda: words in site.doorstep.command("status").stdout and words in site.doorstep.agent.output(), words, 60
    )
    (broken / "uvloop.py").unlink()
    port = site.boot()
    # Its tracebacks were asked for, and must not fail the lab's look at the logs.
    for log in (*site.state.path.glob("responder.log*"), site.doorstep.agent.log):
        log.write_text("")

    site.doorstep.stop()
    namespace, processes = site.doorstep.status()["namespace"], site.pids("haproxy")
    kill(processes[0])
    wait_until(lambda: all(map(has_ended, processes)), "HAProxy to end")
    with inside(namespace):
        squatter = socket.create_server(("", 80))
    with squatter:
        site.doorstep.start(wait=False)
        for text in (lambda: site.doorstep.command("status").stdout, site.doorstep.agent.output):
            wait_until(lambda text=text: "haproxy does not start: " in text() and "in use" in text(), "the cause", 60)
    site.wait_served(port)


def test_a_reload_or_a_check_that_fails_for_a_while_is_tried_again(lab):
    site = Deployment(lab, "ovs", start=False)
    programs, fault = lab.folder("programs"), lab.directory / "fault"
    check_fails = f'[ "$1" = -c ] && [ -e {fault} ] && echo "out of memory" >&2 && exit 1'
    (programs / "haproxy").write_text(f'#!/bin/sh\n{check_fails}\nexec {shutil.which("haproxy")} "$@"\n')
    (programs / "haproxy").chmod(0o755)
    site.doorstep.start(env={"PATH": f"{programs}:{os.environ['PATH']}"})
    port = site.boot()
    fault.touch()
    site.channels_file.write_text(channels_toml(echo_on(site, 7)))
    wait_until(lambda: "out of memory" in site.troubles().get("haproxy", ""), "the refusal")
    with inside(site.report()["namespace"]):
        squatter = socket.create_server(("", 7))
    with squatter:
        fault.unlink()
        wait_until(lambda: "kept its old configuration" in site.troubles().get("haproxy", ""), "the failed reload", 60)
        assert who(site.boot().guest)
    wait_reaches(port.guest, 7)


def test_frozen_processes_are_replaced_and_an_old_worker_holds_up_no_port(lab):
    site = Deployment(lab, "ovs")
    port = site.boot()
    site.set_channels(**echo_on(site, 7))
    held = port.guest.connect(7)
    assert echoes(held)
    site.set_channels(**echo_on(site, 7, 8))
    processes = site.haproxy.processes()
    kill(processes.old[0], signal.SIGSTOP)
    newcomer = site.cloud.boot(port.network)
    assert newcomer.instance_id in newcomer.guest.wait_served(within=60).text
    [responder] = site.pids("responder")
    for frozen in ([processes.old[0], responder], [processes.current]):
        for pid in frozen:
            kill(pid, signal.SIGSTOP)
        wait_until(lambda frozen=frozen: all(map(has_ended, frozen)), "the frozen processes to be ended", 90)
        site.wait_served(port)
    assert not echoes(held) and reaches(port.guest, 8)


def test_an_options_file_that_is_missing_or_empty_for_a_moment_changes_nothing(lab):
    site = Deployment(lab, "ovs", start=False)
    folder = lab.folder("conf.d")
    options = shutil.copy(site.doorstep.config_file, folder / "agent.conf")
    site.doorstep.start(config=("--config-dir", folder))
    site.set_channels(**echo_on(site, 7))
    port = site.boot()
    held, last_good = port.guest.connect(7), site.state.read("channels.v1.toml")
    with Poller(port.guest, port.instance_id) as poller:
        for damage in (options.unlink, lambda: options.write_text("")):
            damage()
            wait_until(lambda: "is missing or empty" in site.troubles().get("config_refused", ""), "the refusal")
            poller.wait_for_more()
            shutil.copy(site.doorstep.config_file, options)
            wait_until(lambda: not site.troubles(), "the trouble to pass")
    assert poller.failures == [] and echoes(held) and site.state.read("channels.v1.toml") == last_good


def test_the_driver_follows_the_host_but_not_a_setting_that_is_missing_for_a_while(lab):
    site = Deployment(lab, "ovn", start=False)
    site.doorstep.configure({"ovn": {"ovn_sb_connection": ""}})
    remove = "remove", "Open_vSwitch", ".", "external_ids", "ovn-remote"
    restore = "set", "Open_vSwitch", ".", f'external_ids:ovn-remote="{site.cloud.ovn.sb}"'
    site.host.vsctl(*remove)
    site.doorstep.start()
    assert site.report()["driver"] == "ovs"
    site.host.vsctl(*restore)
    port = site.boot()
    flows = site.flows()
    site.host.vsctl(*remove)
    site.doorstep.stop()
    site.doorstep.start(wait=False)
    wait_until(lambda: "has no external_ids:ovn-remote" in site.doorstep.command("status").stdout, "the reason")
    assert site.flows() == flows
    site.host.vsctl(*restore)
    site.boot(port.network)


def relay_slowly(listener, target, seconds):
    """Pass connections on, each after a pause that makes its TLS handshake slow."""

    def carry(client):
        threading.Event().wait(seconds)
        with client, socket.create_connection(target) as server:
            other = {client: server, server: client}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)

    def quietly(work, *arguments):
        with contextlib.suppress(OSError):
            work(*arguments)

    def accept():
        while True:
            threading.Thread(target=quietly, args=(carry, listener.accept()[0]), daemon=True).start()

    threading.Thread(target=quietly, args=(accept,), daemon=True).start()


def test_a_southbound_database_with_a_slow_handshake_is_reached(lab):
    site, ca, number = Deployment(lab, "ovn", start=False), Authority(lab), lab.free_port()
    certificate, key = ca.issue("sb")
    tls = f"--private-key={key}", f"--certificate={certificate}", f"--ca-cert={ca.file}"
    remote, ovn = f"--remote=pssl:{number}:{lab.address}", site.cloud.ovn
    lab.daemon("relay", "ovsdb-server", remote, *tls, f"relay:OVN_Southbound:{ovn.sb}", env=ovn.env)
    with socket.create_server((lab.address, 0)) as listener:
        relay_slowly(listener, (lab.address, number), seconds=2.5)
        options = {"ovn_sb_private_key": key, "ovn_sb_certificate": certificate, "ovn_sb_ca_cert": ca.file}
        site.doorstep.configure({"ovn": {"ovn_sb_connection": "ssl:{}:{}".format(*listener.getsockname()), **options}})
        site.doorstep.start()
        assert who(site.boot().guest)


def test_another_user_can_neither_pose_as_the_stock_agent_nor_turn_the_access_log(lab):
    logs, victim = lab.folder("logs"), lab.directory / "victim"
    site = Deployment(lab, "ovs", access_log=logs / "access.log", start=False)
    victim.touch()
    shutil.chown(logs, "daemon")
    run("ln", "-s", victim, logs / "access.log", user="daemon")
    os.mkfifo(logs / "fifo")
    for title in ("neutron-ovn-metadata-agent", f"neutron-ovn-agent --config-file {logs}/fifo"):
        posing = site.host.daemon("posing", "setpriv", "--reuid=daemon", "bash", "-c", f"exec -a '{title}' sleep 600")
        wait_until(lambda pid=posing.pid: run("cat", f"/proc/{pid}/cmdline").stdout.startswith("neutron"), "its title")
    # Root's own stock agent may have been given a file that another account has replaced.
    site.host.daemon("stock", "bash", "-c", f"exec -a 'neutron-ovn-agent --config-file {logs}/fifo' sleep 600")
    site.doorstep.start()
    assert who(site.boot().guest)
    assert "no access log" in site.logs() and victim.read_text() == ""
