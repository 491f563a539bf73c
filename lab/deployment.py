"""The usual set-up: one host of either driver, running Doorstep in front of a stand-in for Nova."""

import hashlib
import json
from functools import partial
from pathlib import Path

from doorstep.common.errors import HostError
from doorstep.hypervisor.haproxy_master import Master
from doorstep.hypervisor.responder_control import counters
from doorstep.hypervisor.state import StateDirectory
from lab.clouds import CLOUDS
from lab.guards import refuser
from lab.system import processes_in, wait_until
from lab.upstream import Upstream

_MARKS = {"agent": b"agent", "haproxy": b"haproxy.cfg", "responder": b"doorstep.responder"}


def channels_toml(channels):
    def value(item):
        if isinstance(item, dict):
            return "{ " + ", ".join(f"{json.dumps(k)} = {value(v)}" for k, v in item.items()) + " }"
        return json.dumps(item, default=str)

    lines = ["[channels]"]
    for name, keys in channels.items():
        lines += [f"[channels.{name}]", *(f"{key} = {value(item)}" for key, item in keys.items())]
    return "\n".join(lines) + "\n"


class Deployment:
    def __init__(self, lab, driver, nova=None, **options):
        self.lab, self.cloud = lab, CLOUDS[driver](lab)
        self.host = self.cloud.host
        self.nova = nova or Upstream(lab)
        self.channels_file = lab.directory / f"{self.host.name}-channels.toml"
        self.channels_file.write_text(channels_toml({}))
        self.secrets = lab.folder(f"{self.host.name}-secrets")
        self.doorstep = self.cloud.doorstep(
            nova=self.nova, channels_file=self.channels_file, secrets_dir=self.secrets, **options
        )
        self.state = StateDirectory(self.doorstep.sections["DEFAULT"]["state_path"])
        self.haproxy = Master(self.state, timeout=30)

    def boot(self, network=None, **details):
        """A port whose guest is being served."""
        port = self.cloud.boot(network or self.cloud.network(), **details)
        self.wait_served(port)
        return port

    def wait_served(self, port, within=60.0):
        """Only silence and 503 say "not yet". A guest takes a refusal or a reset as final, so the lab does too."""
        family = 4 if port.network.next_hop else 6
        ask = partial(port.guest.first_answer, "/doorstep/v1/channels", family=family, timeout=30, connect_timeout=0.1)
        with port.guest.impatient():
            answer = wait_until(ask, f"an answer in {port.guest.namespace}", within)
        # A guard that refuses is serving the guest too.
        assert answer.status == 200 or refuser(answer), f"the first answer was {answer.status}: {answer.text}"

    def set_channels(self, within=60, **channels):
        """Returns once they are in force."""
        draft = self.channels_file.with_suffix(".new")
        draft.write_text(channels_toml(channels))
        draft.replace(self.channels_file)
        digest = hashlib.sha256(self.channels_file.read_bytes()).hexdigest()

        def in_force():
            report = self.report()
            return report["in_sync"] and report["channels_file_sha256"] == digest

        wait_until(in_force, "the channels to be served", within)

    def report(self):
        return self.doorstep.report()

    def troubles(self):
        return {each["code"]: each["message"] for each in self.report()["troubles"]}

    def port_report(self, port):
        return next((each for each in self.report()["ports"] if each["port_id"] == port.id), {})

    def is_ready(self, port):
        try:
            return self.port_report(port).get("ready", False)
        except (OSError, ValueError):
            return False

    def haproxy_reloads(self):
        """None in the middle of one."""
        try:
            return self.haproxy.processes().reloads
        except HostError:
            return None

    def wait_skipped(self, port, words):
        wait_until(lambda: words in self.port_report(port).get("reason", ""), f"the reason {words!r}")

    def pids(self, *programs):
        """Of Doorstep's processes on this host, oldest first."""
        marks = {_MARKS[program] for program in programs or _MARKS}
        found = []
        # The agent steps into the gateway's namespace for some commands.
        agent = [self.doorstep.agent.pid] if self.doorstep.agent else []
        for pid in sorted({*processes_in(self.host.namespace), *agent}):
            try:
                words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            except OSError:
                continue
            if marks.intersection(words) and b"-c" not in words:
                found.append(pid)
        return found

    def flows(self, bridge="br-doorstep"):
        """Without the stamp."""
        lines = self.host.ofctl("--no-stats", "dump-flows", bridge, "table=0").splitlines()
        return sorted(line for line in lines if "priority=0,metadata=" not in line)

    def lease_waits(self):
        return self.haproxy.counter("lease_waits") + counters(self.state).lease_waits

    def logs(self):
        files = [self.doorstep.agent.log, *sorted(self.state.path.glob("*.log*"))]
        return "".join(f"--- {path.name}\n{path.read_text(errors='replace')}" for path in files)
