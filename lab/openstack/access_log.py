"""The requests that a service under gunicorn has answered, from the server's own log."""

from typing import NamedTuple


class Entry(NamedTuple):
    worker: str
    status: str
    # This is the instance that a metadata proxy named, or "-".
    instance_id: str
    path: str


class AccessLog:
    """Give `options` to gunicorn."""

    def __init__(self, directory):
        self._file = directory / "access.log"
        self.options = f"--access-logfile={self._file}", "--access-logformat=%(p)s %(s)s %({x-instance-id}i)s %(U)s"

    def entries(self):
        # The last line may be half written.
        *lines, _ = self._file.read_text(errors="replace").split("\n")
        return [Entry(*line.split(" ", 3)) for line in lines]
