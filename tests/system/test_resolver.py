"""The resolver of a `dns` channel, asked with dig, and the announcement of a KMS host."""

import json

import pytest

from lab.backends import Echo
from lab.guest import METADATA
from lab.services import servers
from lab.services.recipes import recipes
from lab.traffic import META_DATA
from tests.system.support import only_ovs


def dig(guest, *words, at=METADATA[4]):
    """Return the status, and the values of the answer."""
    lines = guest.run("dig", f"@{at}", "+time=10", "+noall", "+comments", "+answer", *words).stdout.splitlines()
    status = [line for line in lines if "status: " in line][-1].partition("status: ")[2].partition(",")[0]
    return status, *(line.split(None, 4)[4] for line in lines if line and not line.startswith(";"))


@pytest.mark.core
@pytest.mark.parametrize("transport", ["+notcp", "+tcp"])
def test_a_guest_resolves_its_own_channels_and_the_rest_goes_to_the_backends(site, transport):
    own, other, upstream = site.boot(), site.boot(), servers.unbound(site.lab).wait()
    named = {"protocol": "tcp", "port": 443, "names": ["mirror.example", "*.s3.example"], "backends": [Echo(site.lab)]}
    site.set_channels(**recipes(resolver=[upstream]), named=named | {"networks": [own.network.id]})
    for name in ("mirror.example", "MiRRor.example.", "bucket.s3.example"):
        assert dig(own.guest, transport, name) == ("NOERROR", METADATA[4])
        assert dig(own.guest, transport, name, "AAAA") == dig(own.guest, transport, name, "HTTPS") == ("NOERROR",)
        assert dig(other.guest, transport, name) == dig(own.guest, transport, "s3.example") == ("NXDOMAIN",)
    own.guest.wait_for_ipv6()
    assert dig(own.guest, transport, "known.example", at=f"{METADATA[6]}%eth0") == ("NOERROR", "192.0.2.1")
    assert len(dig(own.guest, transport, "big.example", "TXT")) == 21
    both = "+keepopen", "known.example", "mirror.example", "known.example"
    assert dig(own.guest, transport, *both) == ("NOERROR", "192.0.2.1", METADATA[4], "192.0.2.1")
    assert (
        f"answers these names with {METADATA[4]}"
        in site.doorstep.command("trace", own.id, "--channel", "mirror.example").stdout
    )
    site.set_channels(**recipes(resolver=[]), named=named | {"networks": [other.network.id]})
    assert [dig(each.guest, transport, "mirror.example")[0] for each in (own, other)] == ["REFUSED", "NOERROR"]
    assert site.doorstep.command("status").returncode == 0


@only_ovs
def test_windows_can_find_its_kms_by_dns_and_by_metadata(site):
    own, other = site.boot(), site.boot()
    channels = recipes(resolver=[], kms=[Echo(site.lab)])
    site.set_channels(**channels | {"kms": channels["kms"] | {"networks": [own.network.id]}})
    for suffix in ("", ".openstacklocal", ".corp.example"):
        assert dig(own.guest, f"_VLMCS._tcp{suffix}", "SRV") == ("NOERROR", "0 0 1688 kms.doorstep.internal.")
    assert dig(own.guest, "kms.doorstep.internal") == ("NOERROR", METADATA[4])
    assert (
        dig(other.guest, "_vlmcs._tcp.corp.example", "SRV") == dig(other.guest, "kms.doorstep.internal") == ("REFUSED",)
    )
    assert [json.loads(each.guest.request(META_DATA).body).get("kms_host") for each in (own, other)] == [
        f"{METADATA[4]}:1688",
        None,
    ]
    assert "(announced as kms)" in site.doorstep.command("status").stdout
