"""Check the options, and the files that they name, without changing anything or asking any other machine."""

import contextlib
import difflib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from doorstep.cli.diagnosis.versions import is_hypervisor
from doorstep.common.config import certificates, channels_file, credentials
from doorstep.common.config.options import OPTIONS
from doorstep.common.config.reader import Mention, variable_of
from doorstep.common.config.settings import Settings
from doorstep.common.errors import HostError, InputError
from doorstep.common.model.channels import Channel
from doorstep.hypervisor import daemons
from doorstep.hypervisor.ovsdb import southbound
from doorstep.hypervisor.ovsdb.local import LocalDatabase
from doorstep.responder import instances

_NO_PROXY_PROCESS = "HAProxy itself sends an ordinary guest's requests to Nova"
_OWN_USER = "[doorstep] user names the account"
_KEEPS_TRYING = "Doorstep reconnects within a second, for as long as it takes"
_LOGS = "Doorstep logs to standard error"
_AS_ROOT = "the agent runs as root"
# Options of the stock agents that an operator might expect to matter, and why they do not.
NO_EFFECT = {
    "metadata_workers": _NO_PROXY_PROCESS,
    "metadata_backlog": _NO_PROXY_PROCESS,
    "metadata_proxy_socket": _NO_PROXY_PROCESS,
    "metadata_proxy_socket_mode": _NO_PROXY_PROCESS,
    "metadata_proxy_user": _OWN_USER,
    "metadata_proxy_group": _OWN_USER,
    "ip_versions": "the limits count both families together",
    "ovsdb_connection_timeout": _KEEPS_TRYING,
    "ovsdb_retry_max_interval": _KEEPS_TRYING,
    "nova_metadata_ip": "its name is now nova_metadata_host",
    **dict.fromkeys(("log_file", "log_dir", "use_syslog", "use_journal", "log_config_append"), _LOGS),
    **dict.fromkeys(("root_helper", "root_helper_daemon"), _AS_ROOT),
    **dict.fromkeys(("transport_url", "report_interval"), "Doorstep does not use the message bus"),
    **dict.fromkeys(
        ("ovn_nb_connection", "ovn_nb_private_key", "ovn_nb_certificate", "ovn_nb_ca_cert"),
        "Doorstep reads only the Southbound database",
    ),
    **dict.fromkeys(
        ("provider_cidr", "provider_vlan_id", "provider_base_mac", "host_proxy_listen_port"),
        "Doorstep's own addresses never leave the host",
    ),
}
_HOMES = {option.name: section for section, options in OPTIONS.items() for option in options}
_ALSO_READ = {(old.group, old.name) for each in OPTIONS["DEFAULT"] for old in each.deprecated_opts}
# Neutron's files use these names in other sections, for other things.
_COMMON_WORDS: tuple[str, ...] = (
    "driver",
    "user",
    "debug",
    "max_connections",
    "enabled",
    "aliases",
    "tokens",
    "user_data",
    "identity",
)
_COMMON_WORDS += ("listen", "certificate")
_TYPO_LIKENESS = 0.88


@dataclass(slots=True)
class Findings:
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    channels: Sequence[Channel] = ()

    def attempt(self, check: Callable[..., object], *arguments: object, about: str = "") -> None:
        try:
            check(*arguments)
        except InputError as error:
            self.errors.append(f"{about}{error}")


def examine(settings: Settings, mentions: Sequence[Mention]) -> Findings:
    findings = Findings()
    _check_mentions(mentions, findings)
    findings.attempt(credentials.for_nova, settings.nova)
    if settings.issuer:
        findings.attempt(credentials.for_issuer, settings.issuer)
    if settings.inbound:
        findings.attempt(credentials.for_inbound, settings.inbound)
    findings.attempt(daemons.unprivileged_user, settings.user)
    _check_sources(settings, mentions, findings)
    if any(remote.startswith("ssl:") for remote in _southbound_remotes(settings)):
        findings.attempt(southbound.tls_files, settings.southbound)
    findings.attempt(_check_channels, settings, findings)
    findings.errors += certificates.faults(certificates.of_host(settings, findings.channels))
    if settings.metadata_dir:
        findings.errors += instances.check(settings.metadata_dir)
    elif not settings.nova.secret:
        findings.notes.append("metadata_proxy_shared_secret is empty, so anyone who reaches Nova can pose as a guest")
    for endpoint in () if settings.metadata_dir else settings.nova.verified_by_address:
        findings.notes.append(f"Nova is given by address, so its certificate must list {endpoint.host}")
    if settings.access_log and not settings.access_log.parent.is_dir():
        findings.errors.append(f"[doorstep] access_log: there is no folder {settings.access_log.parent}")
    return findings


def _southbound_remotes(settings: Settings) -> Sequence[str]:
    """Where no option names the Southbound database, the agent asks the local switch."""
    if not settings.southbound.remotes and settings.driver != "ovs" and is_hypervisor(settings):
        local = LocalDatabase(settings.ovsdb)
        with contextlib.suppress(HostError, InputError), contextlib.closing(local.database):
            return southbound.locate(settings.southbound, local.connect())[1]
    return settings.southbound.remotes


def _check_sources(settings: Settings, mentions: Sequence[Mention], findings: Findings) -> None:
    variables = (variable_of(section, key) for key, section in _HOMES.items())
    if names := ", ".join(name for name in variables if name in os.environ):
        findings.notes.append(f"these variables override the files, so every command needs them: {names}")
    places = [str(each) for each in mentions if (each.section, each.key) == ("DEFAULT", "config_source")]
    places += [name for name in [variable_of("DEFAULT", "config_source")] if name in os.environ]
    has_secret = settings.nova.secret or settings.metadata_dir
    for place in places:
        complaints = findings.notes if has_secret else findings.errors
        complaints.append(f"{place} is not followed; set metadata_proxy_shared_secret and the like in a file")


def _check_channels(settings: Settings, findings: Findings) -> None:
    if settings.channels_file is None:
        return
    findings.channels = channels_file.load(settings.channels_file)[1]
    for channel in findings.channels:
        about = f"{settings.channels_file}: channel {channel.name!r}: "
        findings.attempt(credentials.for_channel, channel, settings.secrets_dir, about=about)
        if not (channel.networks or channel.projects):
            findings.notes.append(f"{about}it names no networks or projects, so no guest can use it")


def _check_mentions(mentions: Sequence[Mention], findings: Findings) -> None:
    others, places = [], {(each.section, each.key) for each in mentions}
    for mention in mentions:
        home = _HOMES.get(mention.key)
        if home == mention.section or (mention.section, mention.key) in _ALSO_READ:
            continue
        if mention.key == "config_source":
            continue
        if mention.key in NO_EFFECT:
            findings.notes.append(f"{mention} has no effect: {NO_EFFECT[mention.key]}")
        elif home and (mention.key not in _COMMON_WORDS or _is_like(mention.section, ["doorstep", "metadata_policy"])):
            if (home, mention.key) in places:
                findings.notes.append(f"{mention} has no effect: the one in [{home}] is read")
            else:
                findings.errors.append(f"{mention} is not read there; it belongs in [{home}]")
        elif not home and mention.section in OPTIONS and (meant := _is_like(mention.key.replace("-", "_"), [*_HOMES])):
            findings.errors.append(f"{mention} is unknown; did you mean {meant!r}?")
        else:
            others.append(f"[{mention.section}] {mention.key}")
    if others:
        findings.notes.append(f"these have no effect here: {', '.join(dict.fromkeys(others))}")


def _is_like(word: str, known: Sequence[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word[:80], known, n=1, cutoff=_TYPO_LIKENESS)), None)
