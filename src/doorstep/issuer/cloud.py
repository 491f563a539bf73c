"""Judge a host's claim by Neutron's and Nova's APIs. Any chassis can rewrite OVN's own record of a binding."""

from collections.abc import Mapping, Sequence
from typing import Any

import requests
from keystoneauth1 import exceptions, loading
from keystoneauth1.session import TCPKeepAliveAdapter
from oslo_config import cfg

from doorstep.common.config.reader import Reader
from doorstep.common.contracts.issuance import LOOKUP_SECONDS
from doorstep.common.errors import InputError
from doorstep.issuer.settings import host_name
from doorstep.issuer.verdicts import THREADS, Claim, RightsError, UnavailableError, not_on_host

Record = Mapping[str, Any]
_NOBODY = "00000000-0000-4000-8000-000000000000"
_SERVER_HOST = "OS-EXT-SRV-ATTR:host"
# In a live migration and an evacuation, a guest runs before Nova has named its new host.
_MOVING = ("migrating", "rebuild_spawning")
_ENDED = ("completed", "done", "confirmed", "reverted", "error", "failed", "cancelled")


class Cloud:
    def __init__(self, read: Reader) -> None:
        self._neutron, self._nova = _adapter(read, "neutron", "network"), _adapter(read, "nova", "compute")

    def __call__(self, claim: Claim) -> str | None:
        port = _get(self._neutron, f"/v2.0/ports/{claim.port_id}", "port")
        if port is None:
            # Neutron hides a port that the account may not read.
            self._check_neutron()
            return "Neutron has no such port"
        _require(port, "binding:host_id", "neutron")
        if objection := port_objection(claim, port):
            return objection
        # Only an admin can show another project's server, whatever the policy. A list needs less.
        servers = _get(self._nova, "/servers/detail", "servers", all_tenants=1, uuid=claim.instance_id, limit=1)
        if not servers:
            return "Nova has no such instance"
        if servers[0]["id"] != claim.instance_id:
            raise RightsError("the account in [nova] may not filter servers by uuid")
        _require(server := servers[0], _SERVER_HOST, "nova")
        is_moving = server.get("OS-EXT-STS:task_state") in _MOVING
        moves = _get(self._nova, "/os-migrations", "migrations", instance_uuid=server["id"]) if is_moving else ()
        if moves and not any(each.get("source_compute") for each in moves):
            raise RightsError("the account in [nova] may not read the hosts of a migration")
        return server_objection(claim, server, moves)

    def check_rights(self) -> None:
        """Raise UnavailableError unless the accounts can read all that a verdict needs."""
        self._check_neutron()
        if _get(self._nova, "/servers/detail", "servers", all_tenants=1, uuid=_NOBODY, limit=1):
            raise RightsError("the account in [nova] may not filter servers by uuid")
        for server in _get(self._nova, "/servers/detail", "servers", all_tenants=1, limit=1):
            _require(server, _SERVER_HOST, "nova")
        _get(self._nova, "/os-migrations", "migrations", instance_uuid=_NOBODY)

    def _check_neutron(self) -> None:
        ports = _get(self._neutron, "/v2.0/ports", "ports", limit=1)
        for port in ports:
            _require(port, "binding:host_id", "neutron")
        if not ports and {"admin", "service"}.isdisjoint(self._roles_in_neutron()):
            raise RightsError("the account in [neutron] sees no port; give it the role `service`")

    def _roles_in_neutron(self) -> Sequence[str]:
        session = self._neutron.session
        return session.auth.get_access(session).role_names if hasattr(session.auth, "get_access") else ("admin",)


def port_objection(claim: Claim, port: Record) -> str | None:
    """Only an admin or Nova can set the binding. The port's owner can set its device_id and device_owner."""
    bound = port["binding:host_id"], (port.get("binding:profile") or {}).get("migrating_to")
    if claim.hosts.isdisjoint(host_name(each) for each in bound if isinstance(each, str)):
        return not_on_host(claim, "Neutron", host_name(bound[0] or ""), "Neutron does not bind the port to this host")
    if not port["device_owner"].startswith("compute:"):
        return "the port is not a VM's own"
    found = port["device_id"].lower(), port["project_id"], port["network_id"]
    if found != (claim.instance_id, claim.project_id, claim.network_id):
        return "Neutron has another instance, project or network for the port"
    return None


def server_objection(claim: Claim, server: Record, migrations: Sequence[Record] = ()) -> str | None:
    if server["tenant_id"] != claim.project_id:
        return "the instance is in another project than the port"
    if server.get("status") in ("DELETED", "SOFT_DELETED"):
        return "the instance is deleted"
    hosts = [server[_SERVER_HOST], *(each.get("dest_compute") for each in migrations if each["status"] not in _ENDED)]
    if claim.hosts.isdisjoint(host_name(each or "") for each in hosts):
        return not_on_host(claim, "Nova", host_name(hosts[0] or ""), "Nova does not run the instance on this host")
    return None


def _require(record: Record, field: str, section: str) -> None:
    if field not in record:
        raise RightsError(f"the account in [{section}] may not read {field}")


def _get(adapter: Any, path: str, kind: str, **query: object) -> Any:
    """Return None if one thing was asked for, and there is none."""
    try:
        answer = adapter.get(path, params=query, log=False, raise_exc=False)
        # A wrong endpoint answers 404 too, but does not name what is missing, and says nothing about the guest.
        if answer.status_code == 404 and not query and path.rpartition("/")[2] in answer.text:
            return None
        if answer.status_code == 403:
            raise RightsError(f"the {adapter.service_type} service refuses the account: {answer.text[:200]!r}")
        answer.raise_for_status()
        return answer.json()[kind]
    except exceptions.Unauthorized:
        raise RightsError(f"Keystone refuses the account for the {adapter.service_type} service") from None
    except (exceptions.ClientException, requests.RequestException, ValueError, KeyError, TypeError) as error:
        raise UnavailableError(f"the {adapter.service_type} service: {error}") from None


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
