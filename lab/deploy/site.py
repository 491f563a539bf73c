"""What the runs share: booted hosts, the workstation's Ansible, and a table of what guests saw in each step."""

import contextlib
import json
import re
import time

from lab.clouds.ovn import OvnCloud
from lab.cutover import Watch
from lab.deploy.artifacts import Artifacts
from lab.deploy.host import BootedHost
from lab.deploy.roots import ENV, WORKSTATION
from lab.ovn import OvnCentral
from lab.system import run, wait_until
from lab.traffic import META_DATA, Poller

OFFLINE = "--no-index", "--find-links=/srv/wheels/libraries"
_PLAYBOOKS = "/srv/this/packaging/ansible"
_SSH = "-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o ControlMaster=auto -o ControlPersist=20"


def expect(found, wanted, what):
    if found != wanted:
        raise AssertionError(f"{what}: expected {wanted!r}, found {found!r}")


class _Cloud(OvnCloud):
    def __init__(self, lab):
        self.lab, self.ovn = lab, OvnCentral(lab)


class Site:
    def __init__(self, lab, work, cgroup):
        self.lab, self.work, self.cgroup = lab, work, cgroup
        self.artifacts = Artifacts(work)
        self.cloud = _Cloud(lab)
        self.hosts, self.last_play = [], ""
        # Each guest polls from the moment that it is added here.
        self._pollers = []
        self._stack = contextlib.ExitStack()
        port = lab.free_port()
        control = self.cloud.ovn.directory / "sb.ctl"
        run("ovs-appctl", "-t", control, "ovsdb-server/add-remote", f"ptcp:{port}:{lab.address}")
        self._southbound = f"tcp:{lab.address}:{port}"
        if not (work / "key").exists():
            self._on_workstation("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/srv/key")
        self.public_key = (work / "key.pub").read_text()
        lab.on_close(self._stack.close)

    def add_hosts(self, count, nova=None):
        """With Nova, they are OVN hosts whose stock agent runs."""
        hosts = [BootedHost(self, nova and self._southbound, nova) for _ in range(count)]
        self.hosts += hosts
        for host in hosts:
            host.set_up_switch()
        return hosts

    def poll(self, port, pause=0.1):
        """`port` is anything with `guest` and `instance_id`."""
        self.wait_served(port)
        self._pollers.append(self._stack.enter_context(Poller(port.guest, port.instance_id, pause=pause, timeout=30)))

    def wait_served(self, port):
        port.guest.wait_served(META_DATA, within=300, timeout=5)

    @contextlib.contextmanager
    def step(self, name, interrupts=()):
        """No request may fail in it, unless it interrupts these ports. Then their longest gap is measured."""
        before = [(each.requests, len(each.failures)) for each in self._pollers]
        started = time.monotonic()
        with contextlib.ExitStack() as stack:
            watches = [stack.enter_context(Watch(port)) for port in interrupts]
            yield
        for poller in self._pollers:
            poller.wait_for_more(3)
        marks = list(zip(self._pollers, before, strict=False))
        waits = [wait for poller, (count, _) in marks for wait in poller.latencies[count:]]
        failures = [failure for poller, (_, count) in marks for failure in poller.failures[count:]]
        gap = f"gap {max(each.gap for each in watches):.2f} s" if watches else f"slowest {max(waits):.2f} s"
        seconds = time.monotonic() - started
        print(f"  {name:<58}{len(failures):>4} of {len(waits):<5} failed, {gap:<16}({seconds:.0f} s)", flush=True)
        expect([wrong for each in (*self._pollers, *watches) for wrong in each.wrong], [], "another guest's data")
        if not interrupts:
            expect(failures, [], f"failed requests in {name!r}")

    def play(self, playbook, hosts, *words, fails=False, **variables):
        """Run the real ansible-playbook, over SSH. Return each host's counts, such as `changed`."""
        connection = {
            "ansible_ssh_private_key_file": "/srv/key",
            "ansible_ssh_args": _SSH,
            "ansible_ssh_timeout": 120,
            "ansible_pipelining": True,
            "ansible_python_interpreter": "/usr/bin/python3",
        }
        group = {"hosts": {host.name: {"ansible_host": host.address} for host in hosts}, "vars": connection | variables}
        (self.work / "inventory.json").write_text(json.dumps({"doorstep": group, "doorstep_issuers": group}))
        command = "ansible-playbook", "-i", "/srv/inventory.json", f"{_PLAYBOOKS}/{playbook}.yml", *words
        done = self._on_workstation(*command, check=False)
        if bool(done.returncode) != fails:
            raise AssertionError(f"ansible-playbook exited {done.returncode}:\n{done.stdout[-6000:]}{done.stderr}")
        self.last_play = done.stdout
        recap = re.findall(r"^(\S+) +: (ok=.*)", done.stdout, re.MULTILINE)
        return {name: {key: int(n) for key, n in re.findall(r"(\w+)=(\d+)", counts)} for name, counts in recap}

    def expect_no_change(self, playbook, hosts, *words, **variables):
        if any(counts["changed"] for counts in self.play(playbook, hosts, *words, **variables).values()):
            raise AssertionError(f"a repeated {playbook}.yml changed something:\n{self.last_play}")

    def _on_workstation(self, *command, **options):
        variables = (f"{name}={value}" for name, value in (ENV | {"HOME": "/tmp"}).items())
        return run(
            *WORKSTATION.command(self.work, "env", "-i", *variables, *command), input="", timeout=1500, **options
        )


def server_of(port):
    """Only Doorstep answers this path itself. The stock agent passes it on."""
    port.guest.wait_served(META_DATA, within=300, timeout=5)
    answer = port.guest.request("/doorstep/v1/channels", timeout=60)
    return "doorstep" if answer.status == 200 and '"channels"' in answer.text else "stock"


def wait_healthy(host):
    """Return the status."""

    def status():
        done = host.run("doorstep", "status", "--json", check=False)
        return json.loads(done.stdout) if done.returncode == 0 else None

    return wait_until(status, f"{host.name} to be healthy", 180, interval=1)
