"""What Neutron and Nova need beside them: MariaDB and RabbitMQ."""

import shutil
import signal

from lab.system import run

_SMALL = ("--innodb-log-file-size=8M", "--innodb-buffer-pool-size=64M", "--innodb-use-native-aio=0")


class MariaDb:
    """A server with one database, `neutron`: empty, or copied from what `save` left in `template`."""

    def __init__(self, lab, template=None):
        self.directory = lab.folder(lab.unique("db"))
        self._data, self._socket = self.directory / "data", self.directory / "db.sock"
        options = ("--no-defaults", f"--datadir={self._data}", *_SMALL)
        if template:
            shutil.copytree(template, self._data)
        else:
            run("mariadb-install-db", *options, "--skip-test-db", "--skip-name-resolve", "--force")
        self.server = lab.daemon(
            self.directory.name,
            *("mariadbd", *options, "--user=root", "--skip-networking", f"--socket={self._socket}"),
            f"--pid-file={self.directory}/pid",
        )
        self.server.wait_until(self._socket.exists, "MariaDB to listen")
        self.url = self.database("neutron")

    def database(self, name):
        """The URL of another database, which is made if it is new."""
        self._client(f"--execute=CREATE DATABASE IF NOT EXISTS {name} CHARACTER SET utf8")
        return f"mysql+pymysql://root@/{name}?unix_socket={self._socket}"

    def sql(self, statement):
        """The rows of the answer, each a list of strings."""
        return [line.split("\t") for line in self._client("neutron", f"--execute={statement}").splitlines()]

    def save(self, folder):
        """Stop for good, and keep the data."""
        self.server.stop(signal.SIGTERM)
        shutil.copytree(self._data, folder, dirs_exist_ok=True)

    def _client(self, *words):
        return run("mariadb", "--no-defaults", f"--socket={self._socket}", "-uroot", "-BN", *words).stdout


class RabbitMq:
    """Call `wait` before use."""

    def __init__(self, lab):
        self.lab = lab
        self.directory = lab.folder(lab.unique("rabbit"))
        self.port = lab.free_port()
        self.url = f"rabbit://guest:guest@{lab.address}:{self.port}/"
        config_file = self.directory / "rabbitmq.conf"
        config_file.write_text(f"listeners.tcp.1 = {lab.address}:{self.port}\nloopback_users = none\n")
        (self.directory / "plugins").write_text("[].\n")
        mapper = {"ERL_EPMD_PORT": str(lab.free_port())}
        lab.daemon(f"{self.directory.name}-epmd", "epmd", env=mapper)
        self.server = lab.daemon(
            self.directory.name,
            # The command on PATH would switch to the system's rabbitmq user and folders.
            "/usr/lib/rabbitmq/bin/rabbitmq-server",
            cwd=self.directory,
            env={
                **mapper,
                "HOME": str(self.directory),
                "RABBITMQ_NODENAME": f"{self.directory.name}@localhost",
                "RABBITMQ_DIST_PORT": str(lab.free_port()),
                "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
                "RABBITMQ_LOG_BASE": str(self.directory),
                "RABBITMQ_CONFIG_FILE": str(config_file),
                "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "plugins"),
                # One scheduler that does not spin.
                "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none",
            },
        )

    def wait(self):
        self.server.wait_until(lambda: self.lab.is_listening(self.port), "RabbitMQ to listen", 180)
