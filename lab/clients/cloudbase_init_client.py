"""Runs under cloudbase-init's Python: one JSON request in, one answer out."""

import json
import sys

from cloudbaseinit import conf
from cloudbaseinit.metadata.services.httpservice import HttpService
from cloudbaseinit.plugins.common.setuserpassword import SetUserPasswordPlugin


def boot(url, password):
    conf.CONF([])
    conf.CONF.set_override("metadata_base_url", url, group="openstack")
    service = HttpService()
    if not (service.load() and service.can_post_password):
        sys.exit("cloudbase-init found no metadata service that takes a password")
    found = {
        "instance_id": service.get_instance_id(),
        "hostname": service.get_host_name(),
        "public_keys": service.get_public_keys(),
        "user_data": service.get_user_data().decode(),
        "had_password": service.is_password_set,
        "kms_host": service.get_kms_host(),
    }
    service.get_network_details_v2()
    # The rest of the plugin would change an account of the lab machine.
    SetUserPasswordPlugin()._set_metadata_password(password, service)
    return found


if __name__ == "__main__":
    json.dump(boot(**json.load(sys.stdin)), sys.stdout)
