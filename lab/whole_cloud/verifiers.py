"""Two unmodified programs that accept identity tokens: Vault, and Keystone behind Apache's mod_auth_openidc.

Each is set up by the manual's own recipe. `python -m lab.whole_cloud.verifiers` installs Vault.
"""

import json
import re
import secrets

from lab import conda
from lab.openstack.venvs import CHECKOUT
from lab.system import run

_VAULT = "vault", "2.0"
_MODULES = "mpm_event authn_core authz_core authz_user headers proxy proxy_http auth_openidc"
_MANUAL = CHECKOUT / "docs/identity.md"


def recipe(start, issuer=None, project_id="PROJECT_ID"):
    """Return the manual's block of code that begins like this, with the lab's values in it."""
    (block,) = (each for each in re.findall(r"```\w+\n(.*?)```", _MANUAL.read_text(), re.S) if each.startswith(start))
    if issuer is None:
        return block
    values = {
        "https://identity.example:8443": issuer.url,
        "/etc/pki/ca.pem": str(issuer.authority.file),
        "PROJECT_ID": project_id,
    }
    return re.sub(rf"(?<!_)(?:{'|'.join(map(re.escape, values))})", lambda found: values[found[0]], block)


class Vault:
    def __init__(self, lab):
        program, token = conda.program(*_VAULT), secrets.token_hex(16)
        self.address = f"{lab.address}:8200"
        self.env = {"VAULT_ADDR": f"http://{self.address}", "VAULT_TOKEN": token, "HOME": str(lab.folder("vault"))}
        self.env["PATH"] = f"{program.parent}:/usr/bin:/bin"
        development = {"VAULT_DEV_ROOT_TOKEN_ID": token, "VAULT_DEV_LISTEN_ADDRESS": self.address}
        daemon = lab.daemon("vault", program, "server", "-dev", "-dev-no-store-token", env=self.env | development)
        daemon.wait_until(lambda: "Development mode should NOT" in daemon.output(), "Vault to start", 300)

    def shell(self, script):
        return run("bash", "-ec", script, env=self.env).stdout


def apache_before(keystone, issuer, lab):
    """Start Apache in front of Keystone, and return the URL at which it takes tokens."""
    folder, port = lab.folder("apache"), lab.free_port()
    lines = [
        *(f"LoadModule {name}_module /usr/lib/apache2/modules/mod_{name}.so" for name in _MODULES.split()),
        *(f"ServerName {lab.address}", f"Listen {lab.address}:{port}", "User nobody", "Group nogroup"),
        *(f"PidFile {folder}/pid", f"DefaultRuntimeDir {folder}", "ErrorLog /dev/stderr"),
        f"ProxyPass /v3 {keystone.url} disablereuse=on",
        recipe("OIDC", issuer),
    ]
    (folder / "apache.conf").write_text("\n".join(lines))
    daemon = lab.daemon("apache", "apache2", "-d", folder, "-f", folder / "apache.conf", "-DFOREGROUND")
    daemon.wait_until(lambda: lab.is_listening(port), "Apache to listen")
    return f"http://{lab.address}:{port}/v3"


def forge_subject(url, issuer, subject):
    """Send Keystone the headers that Apache would, on a path that Apache does not guard. Return the status."""
    request = {"methods": ["openid"], "openid": {"identity_provider": "doorstep", "protocol": "openid"}}
    headers = "Content-Type: application/json", f"OIDC-iss: {issuer.url}", f"OIDC-sub: {subject}"
    options = "--silent", "--output", "/dev/null", "--write-out", "%{http_code}", *(f"-H{each}" for each in headers)
    return int(
        run("curl", *options, "--data", json.dumps({"auth": {"identity": request}}), f"{url}/auth/tokens").stdout
    )


if __name__ == "__main__":
    conda.install(*_VAULT)
