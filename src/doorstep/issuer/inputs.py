"""Follow the issuer's options and the files that they name. A bad change leaves the last good ones in force."""

import logging
import ssl
from dataclasses import dataclass, replace
from pathlib import Path

from doorstep.common.config import certificates, credentials
from doorstep.common.config.files import FileWatch
from doorstep.common.config.loader import ConfigSource
from doorstep.common.config.options import ISSUER_OPTIONS
from doorstep.common.contracts.certificates import Certificate
from doorstep.common.errors import InputError
from doorstep.issuer.cloud import Cloud
from doorstep.issuer.placement import Placement
from doorstep.issuer.settings import IssuerSettings, issuer_settings
from doorstep.issuer.verdicts import Judge

LOG = logging.getLogger(__name__)
_NEED_RESTART = ("listen", "metrics_listen", "keys_dir")


@dataclass(frozen=True, slots=True)
class Setup:
    settings: IssuerSettings
    tls: ssl.SSLContext
    judge: Judge
    certificates: tuple[Certificate, ...]


def load(source: ConfigSource) -> Setup:
    read = source.read(ISSUER_OPTIONS)
    settings = issuer_settings(read)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # Verifiers come with no certificate.
    tls.verify_mode = ssl.CERT_OPTIONAL
    # A resumed session would skip the check of a host's certificate.
    tls.options |= ssl.OP_NO_TICKET
    tls.num_tickets = 0
    tls.load_verify_locations(cadata=credentials.authority(settings.hosts_ca).decode())
    credentials.load_certificate(tls, credentials.certificate_and_key(settings.certificate))
    own = certificates.of_server(settings.certificate)
    judge = Placement(settings.placement_file) if settings.placement_file else Cloud(read)
    return Setup(settings, tls, judge, (own, *certificates.of_authority(settings.hosts_ca)))


class Inputs:
    def __init__(self, source: ConfigSource) -> None:
        self._source, self._watch = source, FileWatch()
        self.setup = load(source)
        self._files = source.with_content()
        self._watch.has_changed(self._paths())

    def follow(self) -> None:
        if not self._watch.has_changed(self._paths()):
            return
        try:
            # The file that has gone may be the one that denies a host.
            if gone := self._files - self._source.with_content():
                raise InputError(f"{min(gone)} is missing or empty; if that is meant, restart the issuer")
            fresh = load(self._source)
        except InputError:
            self._watch.retry()
            raise
        fixed = {name: getattr(self.setup.settings, name) for name in _NEED_RESTART}
        if waiting := [name for name, value in fixed.items() if getattr(fresh.settings, name) != value]:
            LOG.warning("restart the issuer to apply the changed options (%s)", ", ".join(waiting))
        LOG.info("applying changed files")
        self._files = self._source.with_content()
        self.setup = replace(fresh, settings=replace(fresh.settings, **fixed))

    def _paths(self) -> list[Path]:
        settings = self.setup.settings
        named = settings.certificate, settings.hosts_ca, settings.placement_file
        return [*self._source.paths(), *filter(None, named)]
