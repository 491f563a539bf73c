"""Find what would keep the issuer from giving tokens that verifiers accept."""

import time

from doorstep.common.config import certificates
from doorstep.common.config.reader import as_origin
from doorstep.issuer import keys, peers
from doorstep.issuer.cloud import Cloud
from doorstep.issuer.inputs import Setup
from doorstep.issuer.verdicts import UnavailableError


def examine(setup: Setup, is_offline: bool) -> tuple[list[str], list[str]]:
    """Return the errors, and the notes."""
    settings, notes = setup.settings, []
    errors = certificates.faults(setup.certificates)
    if not errors and not certificates.is_for(settings.certificate, name := as_origin(settings.url).host):
        notes.append(f"the certificate is not for {name}, so a web server must publish the keys at that name")
    own = [keys.read_key(*each) for each in keys.list_keys(settings.keys_dir).items()]
    if is_offline:
        return errors, notes
    if isinstance(setup.judge, Cloud):
        try:
            setup.judge.check_rights()
        except UnavailableError as error:
            errors.append(str(error))
    signer = next((key for key in reversed(own) if key.starts <= time.time()), own[0] if own else None)
    errors += filter(None, [peers.disagreement(settings.url, signer.public["kid"] if signer else None)])
    if not peers.published(settings.url):
        notes.append(f"no issuer answers at {settings.url}, so the keys were compared with no other's")
    return errors, notes
