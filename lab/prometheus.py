"""Reads a lab host's metrics, directly or through a real Prometheus."""

import contextlib
import http.client
import json
from urllib.parse import urlencode

from prometheus_client.parser import text_string_to_metric_families

from lab.system import inside


def _get(host, port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as client:
        with inside(host.namespace):
            client.connect()
        client.request("GET", path)
        answer = client.getresponse()
        return answer.status, answer.read().decode()


def scrape(site):
    return _get(site.host, 9469, "/metrics")[1]


def value(text, name, **labels):
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    [found] = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
    return found


class Prometheus:
    """A real Prometheus on a lab host, which scrapes that host's agent often and evaluates `rules`."""

    def __init__(self, host, rules):
        self._host, folder = host, host.lab.folder(host.lab.unique("prometheus"))
        config = {
            "global": {"scrape_interval": "2s", "scrape_timeout": "2s", "evaluation_interval": "1s"},
            "rule_files": [str(rules)],
            "scrape_configs": [{"job_name": "doorstep", "static_configs": [{"targets": ["127.0.0.1:9469"]}]}],
        }
        (folder / "config.yml").write_text(json.dumps(config))
        options = f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"
        self.daemon = host.daemon("prometheus", "prometheus", *options, "--web.listen-address=127.0.0.1:9090")

    def query(self, expression):
        """Return the series whose value is a number. There are none while Prometheus starts."""
        try:
            status, body = _get(self._host, 9090, f"/api/v1/query?{urlencode({'query': expression})}")
        except ConnectionRefusedError:
            return []
        if status not in (200, 503):
            raise RuntimeError(f"Prometheus refuses {expression}: {body}")
        return (
            [each for each in json.loads(body)["data"]["result"] if each["value"][1] != "NaN"] if status == 200 else []
        )
