"""Runs under the distribution's Python with cloud-init on its path: one JSON request in, one answer out."""

import base64
import importlib
import json
import logging
import logging.handlers
import sys
import tempfile
import time
from pathlib import Path

from cloudinit import distros, helpers
from cloudinit.net import eni, netplan, network_state
from cloudinit.sources.helpers import openstack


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
        json.dump({"crawl": crawl, "convert": convert}[request.pop("action")](folder, **request), sys.stdout)
