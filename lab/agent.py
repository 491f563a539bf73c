"""Doorstep on a lab host, driven only through its command, as an operator would."""

import json
import signal
import sys
from pathlib import Path

from doorstep.hypervisor.state import StateDirectory
from lab.system import wait_until

COMMAND = Path(sys.executable).with_name("doorstep")
SECRET = "lab-shared-secret"


def write_ini(path, sections):
    lines = []
    for section, options in sections.items():
        lines += [f"[{section}]", *(f"{key} = {value}" for key, value in options.items()), ""]
    draft = path.with_suffix(".new")
    draft.write_text("\n".join(lines))
    draft.replace(path)


class Doorstep:
    """`nova` is anything with `address` and `port`. `options` go in [doorstep], `sections` anywhere."""

    def __init__(self, host, nova=None, ovn=None, sections=None, start=True, **options):
        self.host = host
        self.directory = host.lab.folder(f"{host.name}/doorstep")
        self.config_file = self.directory / "agent.ini"
        self.state_path = self.directory / "state"
        self.sections = {
            "DEFAULT": {"state_path": self.state_path, "metadata_proxy_shared_secret": SECRET},
            "ovs": {"ovsdb_connection": host.ovsdb},
            "ovn": {"ovn_sb_connection": ovn.sb} if ovn else {},
        }
        if nova:
            self.sections["DEFAULT"] |= {"nova_metadata_host": nova.address, "nova_metadata_port": nova.port}
        self.configure(sections, **options)
        self.agent = None
        if start:
            self.start()

    def configure(self, sections=None, **options):
        for section, values in {**(sections or {}), "doorstep": options}.items():
            self.sections.setdefault(section, {}).update(values)
        write_ini(self.config_file, self.sections)

    def start(self, wait=True, env=None, config=None):
        config = config or ("--config-file", self.config_file)
        self.agent = self.host.daemon("doorstep", COMMAND, "agent", *config, env=env)
        if wait:
            self.wait_in_sync()

    def wait_in_sync(self):
        self.agent.wait_until(self._is_in_sync, "Doorstep to be in sync")

    def report(self):
        """What the agent tells `doorstep status`. Under emulation, starting that in a loop would starve it."""
        state = StateDirectory(Path(self.sections["DEFAULT"]["state_path"]))
        with state.connect("agent.sock", 30) as connection, connection.makefile("rb") as answer:
            return json.load(answer)

    def _is_in_sync(self):
        try:
            return self.report()["in_sync"]
        except (OSError, ValueError):
            return False

    def stop(self, number=signal.SIGTERM):
        return self.agent.stop(number)

    def command(self, name, *words, check=False):
        """`name` may be two words, as in "port add"."""
        return self.host.run(COMMAND, *name.split(), "--config-file", self.config_file, *words, check=check)

    def status(self):
        done = self.command("status", "--json")
        if not done.stdout:
            raise RuntimeError(f"doorstep status printed nothing: {done.stderr}")
        return json.loads(done.stdout)

    def own_policy(self, port_id):
        """Return the keys in force that the port itself has set."""
        choices = self.port(port_id)["metadata_policy"].get("choices", {})
        return {key: value for key, (value, setter, _) in choices.items() if setter == "port"}

    def port(self, port_id):
        return next((port for port in self.status()["ports"] if port["port_id"] == port_id), None)

    def wait_ready(self, port_id):
        wait_until(lambda: (self.port(port_id) or {}).get("ready"), f"port {port_id} to be ready")
