"""Judge a host's claim by Neutron's and Nova's APIs. Any chassis can rewrite OVN's own record of a binding."""

from collections.abc import Mapping
from typing import Any

import requests
from keystoneauth1 import exceptions, loading
from keystoneauth1.session import TCPKeepAliveAdapter
from oslo_config import cfg

from doorstep.common.config.reader import Reader
from doorstep.common.contracts.issuance import LOOKUP_SECONDS
from doorstep.common.errors import InputError
from doorstep.issuer.settings import host_name
from doorstep.issuer.verdicts import THREADS, Claim, UnavailableError

Record = Mapping[str, Any]
_SERVER_HOST = "OS-EXT-SRV-ATTR:host"
# In a live migration and an evacuation, a guest runs before Nova has named its new host.
_MOVING = ("migrating", "rebuild_spawning")


class Cloud:
    def __init__(self, read: Reader) -> None:
        self._neutron, self._nova = _adapter(read, "neutron", "network"), _adapter(read, "nova", "compute")

    def __call__(self, claim: Claim) -> str | None:
        port = _get(self._neutron, f"/v2.0/ports/{claim.port_id}", "port")
        if port is None:
            return "Neutron has no such port"
        if "binding:host_id" not in port:
            raise UnavailableError("the account in [neutron] may not read binding:host_id")
        if objection := port_objection(claim, port):
            return objection
        server = _get(self._nova, f"/servers/{claim.instance_id}", "server")
        if server is None:
            return "Nova has no such instance"
        if _SERVER_HOST not in server:
            raise UnavailableError(f"the account in [nova] may not read {_SERVER_HOST}")
        return server_objection(claim, server)


def port_objection(claim: Claim, port: Record) -> str | None:
    """Only an admin or Nova can set the binding. The port's owner can set its device_id and device_owner."""
    bound = port["binding:host_id"], (port.get("binding:profile") or {}).get("migrating_to")
    if claim.hosts.isdisjoint(host_name(each) for each in bound if isinstance(each, str)):
        return "Neutron does not bind the port to this host"
    if not port["device_owner"].startswith("compute:"):
        return "the port is not a VM's own"
    found = port["device_id"].lower(), port["project_id"], port["network_id"]
    if found != (claim.instance_id, claim.project_id, claim.network_id):
        return "Neutron has another instance, project or network for the port"
    return None


def server_objection(claim: Claim, server: Record) -> str | None:
    if server["tenant_id"] != claim.project_id:
        return "the instance is in another project than the port"
    is_moving = server.get("OS-EXT-STS:task_state") in _MOVING
    if not is_moving and host_name(server[_SERVER_HOST] or "") not in claim.hosts:
        return "Nova does not run the instance on this host"
    return None


def _get(adapter: Any, path: str, kind: str) -> Record | None:
    try:
        answer = adapter.get(path, log=False, raise_exc=False)
        # A wrong endpoint answers 404 too, but does not name what is missing, and says nothing about the guest.
        if answer.status_code == 404 and path.rpartition("/")[2] in answer.text:
            return None
        answer.raise_for_status()
        record: Record = answer.json()[kind]
    except (exceptions.ClientException, requests.RequestException, ValueError, KeyError, TypeError) as error:
        raise UnavailableError(f"the {adapter.service_type} service: {error}") from None
    return record


def _adapter(read: Reader, section: str, service_type: str) -> Any:
    parsed, connections = read.parsed, requests.Session()
    for scheme in ("http://", "https://"):
        connections.mount(scheme, TCPKeepAliveAdapter(pool_maxsize=THREADS))
    loading.register_auth_conf_options(parsed, section)
    loading.register_session_conf_options(parsed, section)
    loading.register_adapter_conf_options(parsed, section, include_deprecated=False)
    defaults = {"service_type": service_type, "valid_interfaces": ["internal", "public"], "timeout": LOOKUP_SECONDS}
    for name, value in defaults.items():
        parsed.set_default(name, value, section)
    try:
        if (auth := loading.load_auth_from_conf_options(parsed, section)) is None:
            raise InputError(f"set auth_type in [{section}], or placement_file in [issuer]")
        session = loading.load_session_from_conf_options(parsed, section, auth=auth, session=connections)
        return loading.load_adapter_from_conf_options(parsed, section, session=session)
    except cfg.NoSuchOptError:
        raise InputError(f"[{section}]: a $ refers to an unknown option; write $$ for a dollar") from None
    except (exceptions.ClientException, cfg.Error, TypeError) as error:
        raise InputError(f"[{section}]: {error}") from None
