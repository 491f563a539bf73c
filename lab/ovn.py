"""OVN's central services: the Northbound and Southbound databases, and ovn-northd."""

from lab.system import run

SCHEMAS = "/usr/share/ovn"


class OvnCentral:
    """`nb` and `sb` are the addresses to connect to, from the seal or from a host."""

    def __init__(self, lab):
        self.lab = lab
        self.directory = lab.folder(lab.unique("ovn"))
        self.env = {f"{name}_RUNDIR": str(self.directory) for name in ("OVN", "OVS")}
        _, self.nb = self._database("nb")
        self.sb_server, self.sb = self._database("sb")
        self.northd = lab.daemon(
            f"{self.directory.name}-northd",
            *("ovn-northd", f"--ovnnb-db={self.nb}", f"--ovnsb-db={self.sb}"),
            env=self.env,
        )
        self.nbctl("init")
        self.nbctl("--wait=sb", "sync")

    def _database(self, name):
        file, socket = self.directory / f"{name}.db", self.directory / f"{name}.sock"
        run("ovsdb-tool", "create", file, f"{SCHEMAS}/ovn-{name}.ovsschema")
        server = self.lab.daemon(
            f"{self.directory.name}-{name}",
            *("ovsdb-server", file, f"--remote=punix:{socket}", f"--unixctl={self.directory}/{name}.ctl"),
            env=self.env,
        )
        server.wait_until(socket.exists, f"the {name} database")
        return server, f"unix:{socket}"

    def nbctl(self, *words):
        return run("ovn-nbctl", f"--db={self.nb}", "--timeout=100", *words).stdout.strip()

    def sbctl(self, *words):
        return run("ovn-sbctl", f"--db={self.sb}", "--no-leader-only", "--timeout=100", *words).stdout.strip()
