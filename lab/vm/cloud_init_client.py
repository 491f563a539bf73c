"""Runs under the distribution's Python with cloud-init on its path: one JSON request in, one answer out."""

import base64
import ctypes
import gc
import importlib
import json
import logging
import logging.handlers
import math
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

from cloudinit import distros, helpers
from cloudinit.net import eni, netplan, network_state
from cloudinit.sources.helpers import openstack

_NETWORK_NAMESPACE = 0x40000000


def crawl(scratch, datasource, url):
    log = logging.handlers.BufferingHandler(capacity=10_000)
    log.setLevel(logging.WARNING)
    logging.getLogger().addHandler(log)
    paths = helpers.Paths({"cloud_dir": scratch, "run_dir": scratch})
    # Only the lab's address is tried, and the platform is not Amazon's.
    settings = {"metadata_urls": [url], "strict_id": False}
    config = {"datasource_list": [datasource, "None"], "datasource": {datasource: settings}}
    module = importlib.import_module(f"cloudinit.sources.DataSource{datasource}")
    distro = distros.fetch("debian")("debian", {}, paths)
    source = getattr(module, f"DataSource{datasource}")(config, distro, paths)

    started = time.monotonic()
    is_found = source._get_data()
    seconds = time.monotonic() - started
    # The lab hides the interfaces in /sys from cloud-init, and newer versions warn of that.
    warnings = [text for record in log.buffer if "find a fallback interface" not in (text := record.getMessage())]
    if not is_found:
        sys.exit(f"the {datasource} datasource found nothing: {warnings}")
    is_openstack = datasource == "OpenStack"
    return {
        "instance_id": source.get_instance_id(),
        "hostname": source.get_hostname().hostname,
        "public_keys": source.get_public_ssh_keys(),
        "user_data": base64.b64encode(source.userdata_raw or b"").decode(),
        "metadata": {key: value for key, value in source.metadata.items() if key != "random_seed"},
        "ec2_metadata": source.ec2_metadata if is_openstack else None,
        "network_data": source.network_json if is_openstack else None,
        "seconds": seconds,
        "warnings": warnings,
    }


def crawl_together(scratch, datasource, url, namespaces, most_seconds):
    """Fork once cloud-init is loaded, so that no guest's time holds Python's start."""
    importlib.import_module(f"cloudinit.sources.DataSource{datasource}")
    distros.fetch("debian")
    # The collector would make each child copy all of the parent's memory.
    gc.freeze()
    forking = multiprocessing.get_context("fork")
    signal, trigger = os.pipe()

    def guest(namespace, parent):
        os.close(trigger)
        _enter(namespace)
        parent.send("ready")
        os.read(signal, 1)
        try:
            found = crawl(tempfile.mkdtemp(dir=scratch), datasource, url)
        except SystemExit:
            found = None
        parent.send((time.monotonic(), found))

    children = []
    for namespace in namespaces:
        child, parent = forking.Pipe(duplex=False)
        forking.Process(target=guest, args=(namespace, parent), daemon=True).start()
        parent.close()
        children.append(child)
    for child in children:
        child.recv()
    started = time.monotonic()
    # Closing the pipe wakes all of its readers at once.
    os.close(trigger)
    deadline = started + most_seconds
    # Those that are still crawling end with this process.
    ends = [child.recv() if child.poll(max(0, deadline - time.monotonic())) else (math.inf, None) for child in children]
    return [(ended - started, found) for ended, found in ends]


def _enter(namespace):
    with open(f"/run/netns/{namespace}") as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _NETWORK_NAMESPACE):
            raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")


def convert(scratch, network_data, names_by_mac):
    config = openstack.convert_net_json(network_data, known_macs=names_by_mac)
    state = network_state.parse_net_config_data(config, skip_broken=False)
    eni.Renderer({"eni_path": "eni", "netrules_path": None}).render_network_state(state, target=scratch)
    return {
        "config": config["config"],
        "netplan": netplan.Renderer({"features": []})._render_content(state),
        "eni": Path(scratch, "eni").read_text(),
    }


if __name__ == "__main__":
    request = json.load(sys.stdin)
    with tempfile.TemporaryDirectory() as folder:
        action = {"crawl": crawl, "crawl_together": crawl_together, "convert": convert}[request.pop("action")]
        json.dump(action(folder, **request), sys.stdout)
