"""Background requests from a guest, with every failure and wrong answer counted."""

import http.client
import json
import threading
import time

from lab.system import wait_until

META_DATA = "/openstack/latest/meta_data.json"
PASSWORD = "/openstack/latest/password"
_FILES = ("meta_data.json", "user_data", "vendor_data.json", "vendor_data2.json", "network_data.json")
_KEYS = (
    *("", "ami-id", "ami-launch-index", "ami-manifest-path", "block-device-mapping/", "block-device-mapping/ami"),
    *("block-device-mapping/root", "hostname", "instance-action", "instance-id", "instance-type", "local-hostname"),
    *("local-ipv4", "placement/", "placement/availability-zone", "public-hostname", "public-ipv4", "public-keys/"),
    *("public-keys/0/openssh-key", "reservation-id", "security-groups"),
)
# What cloud-init's OpenStack datasource asks for, in order.
CLOUD_INIT_PATHS = (
    *("/openstack", "/openstack"),
    *(f"/openstack/2018-08-27/{name}" for name in _FILES),
    *(f"/latest/meta-data/{key}" for key in _KEYS),
)


class Poller:
    """One request at a time, each on a new connection, as cloud-init makes them."""

    def __init__(self, guest, instance_id, family=4, pause=0.02, timeout=10.0, most_seconds=3600):
        self.requests = 0
        self.failures, self.wrong, self.latencies = [], [], []
        self._stopping = threading.Event()
        arguments = guest, instance_id, family, pause, timeout, time.monotonic() + most_seconds
        self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)

    def __enter__(self):
        self._thread.start()
        self.wait_for_more(1)
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    def wait_for_more(self, count=5):
        target = self.requests + count
        wait_until(lambda: self.requests >= target, f"{count} more requests", 60)

    def _run(self, guest, instance_id, family, pause, timeout, deadline):
        while not self._stopping.wait(pause) and time.monotonic() < deadline:
            started = time.monotonic()
            try:
                answer = guest.request(META_DATA, family=family, timeout=timeout)
                if answer.status != 200:
                    self.failures.append(f"status {answer.status}")
                elif json.loads(answer.body)["uuid"] != instance_id:
                    self.wrong.append(answer.text)
            except (OSError, http.client.HTTPException) as error:
                self.failures.append(repr(error))
            self.latencies.append(time.monotonic() - started)
            self.requests += 1
