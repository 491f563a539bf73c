"""Guests get identity tokens through their host, from a real issuer with a placement file."""

import json
import signal
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest

from doorstep.common.contracts.issuance import GUEST_PATH
from doorstep.guest.join import single_file
from lab.clouds.base import new_id
from lab.deployment import Deployment
from lab.guards import Wiretap, refuser, token_of
from lab.guest_setups import add_pod
from lab.issuer import Issuer, ask, claim_headers
from lab.pki import Authority
from lab.prometheus import scrape, value
from lab.site import Lab
from lab.system import Daemon, kill, wait_until
from tests.system.support import who

ASKING = {"Metadata": "true"}


@pytest.fixture(scope="module")
def issuer():
    with Lab() as lab:
        yield Issuer(lab)


@pytest.fixture(scope="module")
def shared_site(issuer):
    """The switch has no part in this that the other tests leave out, so one driver is enough."""
    site = Deployment(issuer.lab, "ovs", subport_identity="parent")
    assert ask(site.boot().guest).status == 404
    issuer.enrol(site.doorstep, tokens_per_minute=0)
    return site


@pytest.fixture
def port(site, issuer):
    yield boot(site, issuer)
    log = issuer.daemon.output()
    # Every token begins with these letters.
    assert "eyJ" not in log + site.logs()
    assert "Traceback" not in log


def boot(site, issuer, **details):
    port = site.boot(**details)
    issuer.place(port)
    wait_for(port, 200)
    return port


def wait_for(port, status, **options):
    return wait_until(lambda: (answer := ask(port.guest, **options)).status == status and answer, status, 60, 0.1)


def claim_of(port):
    return port.id, port.instance_id, port.project_id, port.network.id


def test_a_guest_gets_a_token_that_a_verifier_accepts_by_discovery(site, issuer, port):
    answer = ask(port.guest, "https://vault.example/a?b=c&d")
    claims = issuer.verify(answer.text, "https://vault.example/a?b=c&d")
    assert (answer.headers.get_content_type(), answer.headers["Cache-Control"]) == ("text/plain", "no-store")
    assert claims == {
        "iss": issuer.url,
        "sub": f"project:{port.project_id}:instance:{port.instance_id}",
        "aud": "https://vault.example/a?b=c&d",
        **dict(zip(("port_id", "instance_id", "project_id", "network_id"), claim_of(port), strict=True)),
        "iat": claims["iat"],
        "nbf": claims["iat"] - 60,
        "exp": claims["iat"] + 600,
        "jti": claims["jti"],
    }
    assert issuer.verify(ask(port.guest, family=6).text)["jti"] != claims["jti"]
    [logged] = [line for line in issuer.daemon.output().splitlines() if claims["jti"] in line]
    assert json.loads(logged.partition(" issued ")[2]).items() > claims.items()
    assert value(issuer.metrics(), "doorstep_issuer_requests_total", outcome="issued") >= 2
    assert value(scrape(site), "doorstep_identity_requests_total", status="2xx") >= 2
    with pytest.raises(jwt.InvalidAudienceError):
        issuer.verify(answer.text, "another")


def test_a_request_needs_the_header_and_one_plain_audience(site, issuer, port):
    def status(query, headers=ASKING, **options):
        return port.guest.request(GUEST_PATH + query, headers=headers, **options).status

    assert [status("?audience=a", headers) for headers in ({}, {"Metadata": "no"}, {"metadata": "True"})] == [
        400,
        400,
        200,
    ]
    bad = (
        "",
        "?audience=",
        "?other=a",
        "?audience=a&audience=b",
        "?audience=a%0d%0aX:1",
        "?audience=a+b",
        "?audience=%ff",
    )
    assert [status(query) for query in bad] == [400] * len(bad)
    assert [ask(port.guest, '"' * length).status for length in (255, 256, 2000)] == [200, 400, 400]
    assert (status("?audience=a", method="POST"), status("?audience=a", body=b"body")) == (405, 400)
    for audience in ('","sub":"x', "%[env(HOME)]${HOME}\\", "';#<<"):
        assert issuer.verify(ask(port.guest, audience).text, audience)["instance_id"] == port.instance_id


def test_a_guest_cannot_speak_for_its_neighbour(site, issuer, port):
    victim = boot(site, issuer)
    forged = ask(port.guest, headers=claim_headers(*claim_of(victim)))
    assert issuer.verify(forged.text)["instance_id"] == port.instance_id
    unvouched = site.boot(vouched=False, instance_id=victim.instance_id)
    subport = site.cloud.add_subport(victim, site.cloud.network(), 7)
    site.cloud.plug(subport, site.cloud.guest_for(subport), vouched=False)
    site.wait_served(subport)
    for each in (unvouched, subport):
        assert who(each.guest) == victim.instance_id
        assert (ask(each.guest).status, ask(each.guest).text) == (403, "Only a VM's own NIC gets an identity token.\n")


def test_a_host_gets_tokens_only_for_its_own_guests_and_only_until_it_is_denied(site, issuer, port):
    own, other = issuer.certificate(site.host.name.upper()), issuer.certificate("other.example")
    assert [issuer.ask_as_host(each, *claim_of(port)).status for each in (own, other, None)] == [200, 403, 403]
    assert issuer.ask_as_host(own, port.id, port.instance_id, "another", port.network.id).status == 403
    assert issuer.ask_as_host(own, port.id, new_id(), port.project_id, port.network.id).status == 403
    assert issuer.ask_as_host(own, "../x", *claim_of(port)[1:]).status == 400
    with pytest.raises((ssl.SSLError, ConnectionError)):
        issuer.ask_as_host(issuer.certificate(site.host.name, Authority(site.lab)), *claim_of(port))
    issuer.configure(denied_hosts=f"other.example, {site.host.name.upper()}.")
    assert wait_for(port, 403).text == "The issuer refuses this host.\n"
    assert "refuses this host" in site.doorstep.command("status").stdout
    assert issuer.ask_as_host(issuer.certificate("other"), *claim_of(port)).text == "The issuer refuses this host.\n"
    longer = issuer.certificate(f"{site.host.name}.example")
    assert issuer.ask_as_host(longer, *claim_of(port)).text == "The issuer refuses this host.\n"
    issuer.configure(denied_hosts="not a name!")
    wait_until(lambda: value(issuer.metrics(), "doorstep_issuer_refused_inputs") == 1, "the refusal", 60)
    assert ask(port.guest).status == 403
    issuer.configure(denied_hosts="")
    wait_for(port, 200)


def test_a_container_gets_a_token_only_if_the_owner_says_so(site, issuer, port):
    pod, wiretap = add_pod(port.guest, masquerade=True), Wiretap(port.guest)
    issued = issuer.daemon.output().count(" issued ")
    assert refuser(ask(pod)) == "identity"
    assert issuer.daemon.output().count(" issued ") == issued
    assert (ask(port.guest).status, wiretap.hop_limits(b"eyJ")) == (200, [1])
    wiretap.close()
    for policy in ({"identity": "containers"}, {"identity": "off"}, {"identity": "containers", "hop_limit": 1}):
        port.policy, expected = policy, 403 if policy["identity"] == "off" else 200
        site.cloud.save(port)
        wait_until(lambda e=expected: ask(pod).status == ask(port.guest).status == e, f"{policy} to apply", 60)


@pytest.mark.parametrize(
    ("flaw", "words", "is_local"),
    [
        ({"is_expired": True}, "the certificate expired at", True),
        ({"usage": "serverAuth"}, "cannot be a client's certificate", True),
        ({"name": None, "address": "192.0.2.1"}, "no DNS name", True),
        ({"name": "{}.example"}, "which the host's certificate does not name", False),
        ({"authority": Authority}, "refuses host_certificate", False),
    ],
)
def test_a_host_certificate_that_cannot_work_is_named(site, issuer, port, flaw, words, is_local):
    name = flaw.get("name", "{}") and flaw.get("name", "{}").format(site.host.name)
    details = flaw | {"name": name, "authority": flaw.get("authority") and Authority(site.lab)}
    assert "would sign" in site.doorstep.command("trace", port.id, check=True).stdout
    try:
        site.doorstep.configure({"identity": {"host_certificate": (file := issuer.certificate(**details))}})
        wait_until(lambda: str(file) in str(site.report()["certificates"]), "the agent to read it", 60)
        for command in (("status",), ("trace", port.id), *[("check",)] * is_local):
            done = site.doorstep.command(*command)
            assert (done.returncode, words in done.stdout + done.stderr) == (1, True), done.stdout
        if is_local:
            wait_until(lambda: words in site.doorstep.agent.output(), "the log", 60)
    finally:
        site.doorstep.configure({"identity": {"host_certificate": (file := issuer.certificate(site.host.name))}})
    wait_until(lambda: str(file) in str(site.report()["certificates"]), "the agent to read it", 60)
    metrics = site.host.run("curl", "-sf", "http://127.0.0.1:9469/metrics").stdout
    assert time.time() < value(metrics, "doorstep_certificate_expiry_seconds", file=str(file)) < time.time() + 3e5


def test_an_issuer_names_its_own_bad_certificate_and_keys_that_its_peers_lack(issuer):
    assert issuer.command("--check").returncode == 0
    second = Issuer(issuer.lab, start=False)
    for flaw, words in (({"is_expired": True}, "expired at"), ({"usage": "clientAuth"}, "cannot be a server's")):
        second.configure(certificate=second.certificate(second.name, **flaw))
        assert words in second.command("--check", "--offline").stderr
    second.configure(url=issuer.url, certificate=second.certificate(issuer.name))
    for words in ((), ("--check",)):
        assert "has keys, and keys_dir has none" in second.command(*words).stderr
    assert not list(second.keys_dir.iterdir())
    second.command("--rotate", 0)
    second.start()
    wait_until(lambda: value(second.metrics(), "doorstep_issuer_refused_inputs") == 1, "the alarm", 60)
    assert "does not publish the key" in second.daemon.output()
    assert second.command("--check").returncode == 1
    second.stop()


def test_the_path_obeys_the_policy_and_always_refuses_a_proxy(site, issuer, port):
    def apply(**policy):
        port.policy = policy
        site.cloud.save(port)

    for header in ("X-Forwarded-For", "Forwarded", "Via", "Host"):
        assert refuser(ask(port.guest, headers={header: "evil.example"})) == "refuse_proxied"
    apply(enabled=False)
    assert refuser(wait_for(port, 403)) == "enabled"
    apply(tokens="required", hop_limit=1)
    wait_for(port, 401)
    session, wiretap = token_of(port.guest), Wiretap(port.guest)
    for family in (4, 6):
        assert ask(port.guest, headers=session, family=family).status == 200
    assert wiretap.hop_limits(b"eyJ") == [1, 1]
    wiretap.close()


def test_tokens_keep_coming_through_a_rotation_and_a_renewed_certificate(site, issuer, port):
    def key_id():
        return jwt.get_unverified_header(ask(port.guest).text)["kid"]

    first, early = key_id(), ask(port.guest).text
    added = issuer.command("--rotate").stdout.split()[-1]
    ahead = wait_until(lambda: len((found := issuer.key_set())["keys"]) == 2 and found, "the next key", 60, 0.1)
    assert key_id() == first
    # Its day comes.
    (issuer.keys_dir / added).rename(issuer.keys_dir / f"{_now()}.pem")
    wait_until(lambda: key_id() != first, "the next key to sign", 60, 0.1)
    assert issuer.verify(ask(port.guest).text, key_set=ahead) and issuer.verify(early)

    def serial():
        with issuer.tls().wrap_socket(
            socket.create_connection((issuer.name, issuer.port)), server_hostname=issuer.name
        ) as tls:
            return tls.getpeercert()["serialNumber"]

    before = serial()
    issuer.certificate(issuer.name).replace(issuer.sections["issuer"]["certificate"])
    wait_until(lambda: serial() != before, "the new certificate", 60, 0.1)
    assert issuer.ask_as_host(issuer.certificate(site.host.name), *claim_of(port)).status == 200


def _now():
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())


def test_an_issuer_that_is_away_or_frozen_gives_503_and_harms_no_other_request(site, issuer, port):
    assert issuer.stop() == 0
    assert (ask(port.guest, timeout=60).status, who(port.guest)) == (503, port.instance_id)
    assert ask(port.guest, "").status == 400
    issuer.start()
    assert ask(port.guest).status == 200
    kill(issuer.daemon.pid, signal.SIGSTOP)
    try:
        with ThreadPoolExecutor(20) as pool:
            # These are more than the VM's places at Nova.
            waiting = [pool.submit(ask, port.guest, timeout=90) for _ in range(20)]
            assert who(port.guest) == port.instance_id
            assert {each.result().status for each in waiting} == {503}
    finally:
        kill(issuer.daemon.pid, signal.SIGCONT)
    wait_for(port, 200)


def test_the_guest_tool_prints_a_token_or_keeps_one_in_a_file(site, issuer, port, tmp_path):
    (program := tmp_path / "doorstep-guest").write_text(single_file())
    command = sys.executable, "-IS", program, "identity", "--audience", "api://x&y"
    assert issuer.verify(port.guest.run(*command).stdout.strip(), "api://x&y")["port_id"] == port.id

    unplaced, file, log = site.boot(), tmp_path / "token", tmp_path / "log"
    refused = unplaced.guest.run(*command, "--timeout", 1000, check=False)
    assert (refused.returncode, refused.stdout, "HTTP 403: The cloud does not" in refused.stderr) == (1, "", True)
    keeper = Daemon(*command, "--file", file, log=log, namespace=unplaced.guest.namespace)
    keeper.wait_until(lambda: "trying again" in keeper.output(), "the refusal")
    issuer.place(unplaced)
    keeper.wait_until(file.exists, "the token")
    keeper.stop()
    assert issuer.verify(file.read_text(), "api://x&y")["port_id"] == unplaced.id
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_vm_has_a_rate_of_its_own_and_a_host_trusts_only_the_named_issuer(lab):
    site, issuer = Deployment(lab, "ovn"), Issuer(lab)
    issuer.enrol(site.doorstep, tokens_per_minute=0)
    greedy, neighbour = boot(site, issuer), boot(site, issuer)
    second_nic = site.boot(instance_id=greedy.instance_id)
    site.doorstep.configure({"identity": {"tokens_per_minute": 5}})
    wait_for(greedy, 429)
    assert [ask(each.guest).status for each in (second_nic, neighbour)] == [429, 200]
    assert who(greedy.guest) == greedy.instance_id
    assert value(scrape(site), "doorstep_limited_total", resource="identity_tokens") >= 2

    # The hosts' CA signs the issuer's certificate too, so a host could pose as the issuer but for its name.
    issuer.stop()
    issuer.configure(certificate=issuer.certificate("other.example"))
    issuer.start()
    assert ask(neighbour.guest, timeout=60).status == 503

    site.doorstep.configure({"identity": {"host_certificate": lab.directory / "absent.pem"}})
    wait_until(lambda: "absent.pem" in site.troubles().get("credentials_refused", ""), "the trouble", 60)
    assert who(neighbour.guest) == neighbour.instance_id
