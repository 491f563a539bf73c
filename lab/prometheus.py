"""Reads a lab host's metrics."""

import http.client

from prometheus_client.parser import text_string_to_metric_families

from lab.system import inside


def scrape(site):
    client = http.client.HTTPConnection("127.0.0.1", 9469, timeout=30)
    with inside(site.host.namespace):
        client.connect()
    client.request("GET", "/metrics")
    with client.getresponse() as answer:
        return answer.read().decode()


def value(text, name, **labels):
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    [found] = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
    return found
