"""Call Doorstep's API over OpenStackClient's own session with Neutron."""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from openstack import exceptions as sdk_exceptions
from osc_lib.exceptions import CommandError

_PATH = "/external-service-channels"
_ONE = "external_service_channel"
_MANY = "external_service_channels"
_HOSTS = "/doorstep-hosts"
_PRECONDITION_FAILED = 412
_ATTEMPTS = 10

ChannelFields = dict[str, Any]
_IDS_PER_REQUEST = 100


class Client:
    def __init__(self, network: Any) -> None:
        self._network = network

    def create(self, fields: ChannelFields) -> ChannelFields:
        return dict(self._call("POST", _PATH, json={_ONE: fields})[_ONE])

    def update(self, channel_id: str, fields: ChannelFields) -> None:
        self._call("PUT", f"{_PATH}/{channel_id}", json={_ONE: fields})

    def delete(self, channel_id: str) -> None:
        self._call("DELETE", f"{_PATH}/{channel_id}")

    def search(self, **filters: object) -> list[ChannelFields]:
        return self._list(_PATH, _MANY, {**filters, "sort_key": "name", "sort_dir": "asc"})

    def find(self, name_or_id: str) -> ChannelFields:
        # Neutron drops an empty filter, and would list every channel.
        found = name_or_id and (self.search(id=name_or_id) or self.search(name=name_or_id))
        if not found:
            raise CommandError(f"No channel with a name or ID of {name_or_id!r} is offered to this project")
        return found[0]

    def show(self, kind: str, name_or_id: str) -> dict[str, Any]:
        """Return a "network" or a "port" with all its attributes, which the SDK would not."""
        if not name_or_id:
            raise CommandError(f"The {kind}'s name is empty")
        found = getattr(self._network, f"find_{kind}")(name_or_id, ignore_missing=False)
        return dict(self._call("GET", f"/{kind}s/{found.id}")[kind])

    def nics_beside(self, port: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the ports of this port's VM, itself included."""
        same = {name: port[name] for name in ("device_id", "project_id")}
        return (
            self._list("/ports", "ports", same)
            if port["device_owner"].startswith("compute:") and all(same.values())
            else [port]
        )

    def open_on(self, network: str) -> list[str]:
        return list(self.show("network", network).get(_MANY, ()))

    def change_open(self, name_or_id: str, change: Callable[[set[str]], set[str]]) -> None:
        self.change("network", name_or_id, lambda network: {_MANY: sorted(change(set(network[_MANY])))})

    def change(self, kind: str, name_or_id: str, changes: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Change a network or a port without undoing what somebody else changes meanwhile."""
        for _ in range(_ATTEMPTS):
            present = self.show(kind, name_or_id)
            response = self._network.put(
                f"/{kind}s/{present['id']}",
                json={kind: changes(present)},
                headers={"If-Match": f"revision_number={present['revision_number']}"},
            )
            if response.status_code != _PRECONDITION_FAILED:
                break
        sdk_exceptions.raise_from_response(response)

    def networks_with(self, channel_id: str) -> list[str]:
        return [each["id"] for each in self._list("/networks", "networks", {_MANY: channel_id, "fields": "id"})]

    def owners_vms_with(self, channel_id: str) -> list[dict[str, Any]]:
        """Return the VMs' ports on the networks where the channel is open, if they are of the network's project."""
        networks = self._list("/networks", "networks", {_MANY: channel_id, "fields": ["id", "project_id"]})
        owners, found = {each["id"]: each["project_id"] for each in networks}, []
        for start in range(0, len(owners), _IDS_PER_REQUEST):
            found += self._list("/ports", "ports", {"network_id": list(owners)[start : start + _IDS_PER_REQUEST]})
        return [
            p for p in found if p["device_owner"].startswith("compute:") and p["project_id"] == owners[p["network_id"]]
        ]

    def channel_state(self, channel_id: str) -> dict[str, Any] | None:
        """Return None to a tenant, from whom Neutron hides it."""
        try:
            return dict(self._call("GET", f"/doorstep-channel-states/{channel_id}")["doorstep_channel_state"])
        except (sdk_exceptions.ForbiddenException, sdk_exceptions.NotFoundException):
            return None

    def hosts(self) -> list[dict[str, Any]]:
        return list(self._call("GET", _HOSTS)["doorstep_hosts"])

    def host(self, name: str) -> dict[str, Any]:
        if not name:
            raise CommandError("The host's name is empty")
        return dict(self._call("GET", f"{_HOSTS}/{quote(name, safe='')}")["doorstep_host"])

    def _list(self, path: str, key: str, query: dict[str, object]) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        while True:
            page = self._call("GET", path, params=query)
            found += page[key]
            if not any(link["rel"] == "next" for link in page.get(f"{key}_links", ())):
                return found
            query["marker"] = found[-1]["id"]

    def _call(self, method: str, path: str, **options: Any) -> Any:
        response = self._network.request(path, method, **options)
        if response.status_code == 404 and path in (_PATH, _HOSTS) and "marker" not in options.get("params", ()):
            raise CommandError("This cloud has no channels API: Neutron lacks the doorstep service plugin")
        sdk_exceptions.raise_from_response(response)
        return response.json() if response.content else None
