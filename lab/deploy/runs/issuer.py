"""The issuer of identity tokens, by package, by wheel and in a container."""

from lab.deploy.inspection import expect_no_trace
from lab.deploy.site import OFFLINE, expect
from lab.issuer import Issuer


def main(site, _short):
    files = site.artifacts.files
    methods = {
        "package": {"doorstep_packages": files("debs/this/**/*.deb")},
        "wheel": {"doorstep_wheel": files("wheels/this/*.whl")[0], "doorstep_pip_arguments": OFFLINE},
        "container": {"doorstep_image": "docker-archive:/srv/this.tar"},
    }
    for method, variables in methods.items():
        [host] = site.add_hosts(1)
        issuer = Issuer(site.lab, address=host.address, start=False)
        variables |= {"doorstep_method": method, **_configuration(site, issuer)}
        site.play("issuer", [host], "--check", **variables)
        expect_no_trace(host)
        site.play("issuer", [host], **variables)
        token = _token(issuer)
        owner = host.shell("ps -o user:32= -p $(pgrep -n -f 'bin/[d]oorstep issuer')")
        expect(owner, "doorstep-issuer", "the issuer's account")
        site.expect_no_change("issuer", [host], **variables)

        options = variables["doorstep_issuer_options"]["issuer"]
        wrong = {"doorstep_issuer_options": {"issuer": options | {"hosts_ca": "/etc/doorstep/absent.pem"}}}
        site.play("issuer", [host], fails=True, **variables | wrong)
        expect("absent.pem" in site.last_play, True, "the cause is named")
        host.reboot()
        issuer.wait()
        expect(issuer.verify(token)["instance_id"], "web1", "the token from before the reboot")
        _token(issuer)
        if method == "package":
            host.shell("apt-get purge --yes doorstep-issuer doorstep python3-doorstep; rm -r /var/cache/doorstep")
            expect_no_trace(host)
        host.power_off()
        print(f"  By {method}: installed, refused a wrong option, and kept its key through a reboot", flush=True)


def _configuration(site, issuer):
    contents = {
        "issuer.pem": issuer.certificate(issuer.name).read_text(),
        "ca.pem": issuer.authority.file.read_text(),
        "placement.toml": '[instances.web1]\nhost = "hv1"\nproject_id = "lab"\n',
    }
    for name, content in contents.items():
        (site.work / name).write_text(content)
    options = {"url": issuer.url, "listen": f"0.0.0.0:{issuer.port}"}
    options |= {
        key: f"/etc/doorstep/{name}"
        for key, name in zip(("certificate", "hosts_ca", "placement_file"), contents, strict=True)
    }
    return {
        "doorstep_issuer_files": [f"/srv/{name}" for name in contents],
        "doorstep_issuer_options": {"issuer": options},
    }


def _token(issuer):
    token = issuer.ask_as_host(issuer.certificate("hv1"), "port", "web1", "lab", "lan").text
    expect(issuer.verify(token)["sub"], "project:lab:instance:web1", "the token's subject")
    return token
