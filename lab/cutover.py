"""A host that moves between Neutron's own agent and Doorstep, and a guest that watches it."""

import http.client
import itertools
import shlex
import threading
import time

from lab.agent import COMMAND
from lab.clouds import CLOUDS
from lab.openstack.stock_agent import StockAgent
from lab.system import wait_until
from lab.traffic import META_DATA
from lab.upstream import Upstream

# Shorter than TCP's first retransmission, which would otherwise be what is measured.
_PATIENCE_SECONDS = 0.25
_MOST_SECONDS = 600


class Watch:
    """Asks without a pause worth the name. `gap` is the longest time between two right answers."""

    def __init__(self, port):
        self.answered_at, self.wrong = [], []
        self.failures = 0
        self._port, self._stopping = port, threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._wait_for_answers()
        return self

    def __exit__(self, failure, *_):
        try:
            if failure is None:
                self._wait_for_answers()
        finally:
            self._stopping.set()
            self._thread.join()

    @property
    def gap(self):
        return max(later - earlier for earlier, later in itertools.pairwise(self.answered_at))

    def _wait_for_answers(self):
        target = len(self.answered_at) + 10
        wait_until(lambda: len(self.answered_at) >= target, "the guest to be answered", 120)

    def _poll(self):
        deadline = time.monotonic() + _MOST_SECONDS
        while not self._stopping.wait(0.02) and time.monotonic() < deadline:
            try:
                answer = self._port.guest.request(META_DATA, timeout=_PATIENCE_SECONDS)
            except (OSError, http.client.HTTPException):
                answer = None
            if answer is None or answer.status != 200:
                self.failures += 1
            elif self._port.instance_id in answer.text:
                self.answered_at.append(time.monotonic())
            else:
                self.wrong.append(answer.text)


class StockHost:
    """A host whose guest Neutron's own agent serves, with Doorstep configured but not started."""

    def __init__(self, lab, program, **options):
        self.cloud = CLOUDS["ovn"](lab)
        self.host, self.nova = self.cloud.host, Upstream(lab)
        self.port = self.cloud.boot(self.cloud.network("10.0.0.0/24"))
        self.stock = StockAgent(self.host, self.nova, self.cloud.ovn, program=program, **options)
        self.doorstep = self.cloud.doorstep(nova=self.nova, start=False)
        self.port.guest.wait_served(within=120, timeout=5)

    def take_over(self, *words):
        """Its --start and --stop stand in for systemctl."""
        agent = [str(self.doorstep.config_file), str(self.host.lab.directory / f"{self.host.name}-doorstep.log")]
        script = f'{shlex.quote(str(COMMAND))} agent --config-file "$0" >>"$1" 2>&1 &'
        start, stop = ["sh", "-c", script, *agent], ["sh", "-c", f"kill -KILL -{self.stock.daemon.pid}"]
        return self.doorstep.command("takeover", "--start", shlex.join(start), "--stop", shlex.join(stop), *words)

    def roll_back(self):
        """The lab starts the stock agent itself, so that it can end it again."""
        self.stock.daemon.stop()
        self.stock.daemon.start()
        done = self.doorstep.command("rollback", "--start", "true", "--wait", "100")
        self.stock.daemon.wait_until(self.is_served_by_stock, "the stock agent to serve", 180)
        return done

    def is_served_by_stock(self):
        """Only Doorstep has paths of its own, and it does not pass them to Nova."""
        answer = self.port.guest.answer_or_none("/doorstep/v1/channels", timeout=2)
        return answer is not None and answer.status == 200 and self.port.instance_id in answer.text
