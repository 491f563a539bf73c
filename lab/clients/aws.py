"""Clients that speak AWS's IMDSv2. Each asks the metadata address by itself, so each runs only inside a guest."""

import json
import sys
from pathlib import Path

# `./run` unpacks the packages here.
_UNPACKED = Path("/var/cache/doorstep-lab/unpacked")
_BOTOCORE = """
import sys
from botocore.utils import IMDSFetcher
fetcher = IMDSFetcher(timeout=60, config={"ec2_metadata_v1_disabled": True})
sys.stdout.write(fetcher._get_request(sys.argv[1], None, fetcher._fetch_metadata_token()).text)
"""
# Facter's command would first want to find itself on KVM.
_FACTER = "puts JSON.dump(%i[metadata userdata].to_h { |name| [name, Facter::Resolvers::Ec2.resolve(name)] })"


def botocore_get(guest, path):
    return guest.run(sys.executable, "-c", _BOTOCORE, path).stdout


def facter(guest):
    library = min((_UNPACKED / "facter").rglob("facter.rb"), key=lambda each: len(each.parts)).parent
    command = "ruby", "-I", library, "-rfacter", "-rjson", "-e", _FACTER
    return json.loads(guest.run(*command, env={"EC2_SESSION_TIMEOUT": "60"}).stdout)


def ec2_metadata(guest, *options):
    return guest.run(_UNPACKED / "amazon-ec2-utils/usr/bin/ec2-metadata", *options).stdout
