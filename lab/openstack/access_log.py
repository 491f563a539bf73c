"""The requests that a service has answered, from its server's own log."""

from typing import NamedTuple


class Entry(NamedTuple):
    worker: str
    status: str
    # This is the instance that a metadata proxy named, or "-".
    instance_id: str
    path: str


class AccessLog:
    """Give `options` to gunicorn, or `uwsgi_options` to uWSGI."""

    def __init__(self, directory):
        self._file = directory / "access.log"
        self.options = f"--access-logfile={self._file}", "--access-logformat=%(p)s %(s)s %({x-instance-id}i)s %(U)s"
        fields = "%(pid) %(status) %(var.HTTP_X_INSTANCE_ID) %(uri)"
        self.uwsgi_options = f"--req-logger=file:{self._file}", f"--log-format={fields}"

    def entries(self):
        # The last line may be half written.
        *lines, _ = self._file.read_text(errors="replace").split("\n")
        return [Entry(*line.split(" ", 3)) for line in lines]
