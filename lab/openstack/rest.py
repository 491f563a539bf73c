"""A small client for Neutron's API."""

import http.client
import json
from urllib.parse import urlencode


class ApiError(Exception):
    def __init__(self, status, body):
        self.status = status
        self.message = body["NeutronError"]["message"] if "NeutronError" in (body or {}) else str(body)
        super().__init__(f"{status}: {self.message}")


class Client:
    """Acts as one project with some roles. A `kind` is singular, as in "network" or "security_group"."""

    def __init__(self, address, port, project_id, roles):
        self._server = address, port
        self.project_id = project_id
        self.token = f"{project_id}:{','.join(roles)}"

    def call(self, method, path, body=None):
        client = http.client.HTTPConnection(*self._server, timeout=180)
        try:
            headers = {"X-Auth-Token": self.token, "Content-Type": "application/json"}
            client.request(method, f"/v2.0/{path}", None if body is None else json.dumps(body), headers)
            response = client.getresponse()
            answer = json.loads(response.read() or "null")
        finally:
            client.close()
        if response.status >= 400:
            raise ApiError(response.status, answer)
        return answer

    def create(self, kind, **fields):
        return self.call("POST", _path(kind), {kind: fields})[kind]

    def show(self, kind, resource_id):
        return self.call("GET", f"{_path(kind)}/{resource_id}")[kind]

    def list(self, kind, **query):
        return self.call("GET", f"{_path(kind)}?{urlencode(query, doseq=True)}")[f"{kind}s"]

    def update(self, kind, resource_id, **fields):
        return self.call("PUT", f"{_path(kind)}/{resource_id}", {kind: fields})[kind]

    def delete(self, kind, resource_id):
        self.call("DELETE", f"{_path(kind)}/{resource_id}")

    def network(self, *cidrs, **fields):
        """A network with a subnet for each CIDR."""
        network = self.create("network", **fields)
        for cidr in cidrs:
            self.create("subnet", network_id=network["id"], cidr=cidr, ip_version=6 if ":" in cidr else 4)
        return self.show("network", network["id"])

    def cidrs(self, port):
        """A port's addresses with their prefix lengths."""
        return [
            f"{fixed['ip_address']}/{self.show('subnet', fixed['subnet_id'])['cidr'].partition('/')[2]}"
            for fixed in port["fixed_ips"]
        ]


def _path(kind):
    return kind.replace("_", "-") + "s"
