"""Follow all that the plan needs besides ports: options, channels, secrets and DNS answers.

Each of them changes without a restart, and a bad change leaves the last good value in force.
"""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from doorstep.agent.snapshot import Listener, Pin, Servers, Services
from doorstep.agent.sources.channels_file import ChannelsFile
from doorstep.agent.sources.names import Addresses, Names
from doorstep.agent.sources.nova_certificates import Failing, NovaCertificates
from doorstep.common.config import certificates, credentials
from doorstep.common.config.files import FileWatch
from doorstep.common.config.loader import ConfigSource
from doorstep.common.config.settings import Settings
from doorstep.common.contracts import records
from doorstep.common.contracts.certificates import Certificate
from doorstep.common.contracts.troubles import Code, Trouble
from doorstep.common.errors import InputError
from doorstep.common.model.channels import Channel, Credentials, Endpoint
from doorstep.hypervisor.state import StateDirectory

LOG = logging.getLogger(__name__)
_RETRY_SECONDS = 2.0
_NEED_RESTART = (
    *("state_path", "driver", "ovsdb", "ovs_rundir", "southbound"),
    *("manage_services", "user", "metrics_listen", "debug"),
)


class Inputs:
    def __init__(
        self,
        config: ConfigSource,
        settings: Settings,
        directory: StateDirectory,
        wake: Callable[[], None],
        failing: Failing = frozenset,
    ) -> None:
        self.settings = settings
        self.names = Names(directory, wake)
        # Others need these names resolved too, such as the Southbound servers'.
        self.extra_names: list[str] = []
        self._config = config
        self._config_watch, self._secrets_watch = FileWatch(), FileWatch()
        self._config_files = config.with_content()
        self._config_trouble: Trouble | None = None
        self._retry_at = 0.0
        self._file = ChannelsFile(directory)
        self._nova_credentials = credentials.for_nova(settings.nova)
        self._issuer_credentials = Credentials()
        self._inbound_credentials: Credentials | None = None
        self._credentials: dict[tuple[object, ...], Credentials] = {}
        self._api: tuple[str | None, Mapping[str, Channel], list[Trouble]] = None, {}, []
        self._chosen_from: tuple[object, ...] = ()
        self._channels: list[tuple[Channel, bool]] = []
        self._own_names: list[str] = []
        self._channel_names: list[list[str]] = []
        self._secret_paths = credentials.nova_paths(settings.nova)
        self._addresses: Addresses = {}
        self._certificates = NovaCertificates(directory, wake, failing)
        self._verdicts: Mapping[str, Pin | str] = {}
        self._services: Services | None = None
        self.troubles: list[Trouble] = []
        self.certificates: tuple[Certificate, ...] = ()

    def read_again(self) -> None:
        """Take the files as they are, even if one has gone."""
        self._config_files = set()
        self._config_watch.forget()
        self._secrets_watch.forget()

    def services(self, api_record: str | None) -> Services:
        """Return the same object until something changes."""
        # A read that failed is repeated, since its cause need not be in these files.
        is_refused = self._config_trouble is not None and self._config_trouble.code == Code.CONFIG_REFUSED
        if is_refused and time.monotonic() >= self._retry_at:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._config_watch.retry()
        if self._config_watch.has_changed(self._config.paths()):
            self._reload_settings()
        self._file.follow(self.settings.channels_file)
        if api_record != self._api[0]:
            self._read_api(api_record)
        chosen_from = self.settings, self._file.digest, self._file.refusal, self._api, self._config_trouble
        changed = chosen_from != self._chosen_from
        if changed:
            self._chosen_from = chosen_from
            self._choose_channels()
        changed |= self._secrets_watch.has_changed(self._secret_paths)
        if changed:
            self.certificates = certificates.of_host(self.settings, [channel for channel, _ in self._channels])
        addresses = self.names.resolve([*self._own_names, *self.extra_names], self._channel_names)
        verdicts = (
            {} if self.settings.metadata_dir else self._certificates.follow(self.settings.nova, self._nova_credentials)
        )
        if changed or addresses is not self._addresses or verdicts != self._verdicts or self._services is None:
            self._addresses, self._verdicts = addresses, verdicts
            self._services = self._build()
        return self._services

    def _reload_settings(self) -> None:
        present = self._config.with_content()
        try:
            if gone := self._config_files - present:
                raise InputError(f"{min(gone)} is missing or empty; if that is meant, reload the agent with SIGHUP")
            fresh = self._config.load()
            if fresh.nova != self.settings.nova:
                self._nova_credentials = credentials.for_nova(fresh.nova)
        except InputError as error:
            self._config_trouble = Trouble(Code.CONFIG_REFUSED, f"{error} (the last good options stay in force)")
            return
        self._config_files = present
        fixed = {name: getattr(self.settings, name) for name in _NEED_RESTART}
        waiting = [name for name, value in fixed.items() if getattr(fresh, name) != value]
        message = f"restart the agent to apply the changed options ({', '.join(waiting)})"
        self._config_trouble = Trouble(Code.RESTART_NEEDED, message) if waiting else None
        fresh = replace(fresh, **fixed)
        if fresh != self.settings:
            LOG.info("applying changed options")
            self.settings = fresh

    def _read_api(self, record: str | None) -> None:
        try:
            channels, refused = records.decode_channels(record) if record else ({}, {})
        except InputError as error:
            self._api = record, self._api[1], [Trouble(Code.API_CHANNEL_REFUSED, str(error))]
        else:
            troubles = [Trouble(Code.API_CHANNEL_REFUSED, f"API {why}", key) for key, why in refused.items()]
            self._api = record, channels, troubles

    def _choose_channels(self) -> None:
        settings = self.settings
        self._channels = [
            *((each, False) for each in self._file.channels),
            *((each, True) for each in self._api[1].values()),
        ]
        self._channels.sort(key=lambda pair: (pair[0].transport, pair[0].port, pair[1], pair[0].id))
        self._own_names = [each.host for each in (*self._nova_endpoints(), *self._issuer_endpoints()) if each.is_name]
        self._channel_names = [
            [each.host for each in channel.backends if each.is_name] for channel, _ in self._channels
        ]
        self._secret_paths = credentials.nova_paths(settings.nova) + credentials.issuer_paths(settings.issuer)
        self._secret_paths += credentials.inbound_paths(settings.inbound)
        self._secret_paths += filter(None, (settings.southbound.certificate, settings.southbound.ca_file))
        for channel, _ in self._channels:
            self._secret_paths += credentials.channel_paths(channel, settings.secrets_dir)

    def _nova_endpoints(self) -> tuple[Endpoint, ...]:
        return () if self.settings.metadata_dir else self.settings.nova.endpoints

    def _issuer_endpoints(self) -> tuple[Endpoint, ...]:
        return (self.settings.issuer.endpoint,) if self.settings.issuer else ()

    def _build(self) -> Services:
        troubles = [*filter(None, [self._config_trouble]), *self._api[2]]
        if self._file.refusal:
            troubles.append(Trouble(Code.CHANNELS_FILE_REFUSED, self._file.refusal))
        try:
            self._nova_credentials = credentials.for_nova(self.settings.nova)
        except InputError as error:
            troubles.append(Trouble(Code.CREDENTIALS_REFUSED, f"{error} (the last good ones stay in force)"))
        unresolved = sorted(set(self._own_names).union(*self._channel_names) - self._addresses.keys())
        troubles += [Trouble(Code.NAME_UNRESOLVED, f"{name} does not resolve", name) for name in unresolved]
        listeners = self._listeners(troubles)
        nova_servers = _servers_of(self._nova_endpoints(), self._addresses)
        pins = {address: each for address, each in self._verdicts.items() if isinstance(each, Pin)}
        for address in sorted(self._verdicts.keys() - pins.keys()):
            remedy = "if it is right for a name, set [doorstep] nova_tls_server_name"
            message = f"Nova's certificate at {address} is refused: {self._verdicts[address]}; {remedy}"
            troubles.append(Trouble(Code.CREDENTIALS_REFUSED if pins else Code.NOVA_DOWN, message))
        issuer, inbound = self._issuer(troubles), self.settings.inbound
        try:
            self._inbound_credentials = credentials.for_inbound(inbound) if inbound else None
        except InputError as error:
            outcome = "the last good ones stay in force" if self._inbound_credentials else "no caller is let in"
            troubles.append(Trouble(Code.CREDENTIALS_REFUSED, f"{error} ({outcome})"))
        self.troubles = troubles
        return Services(
            self.settings,
            nova_servers,
            self._nova_credentials,
            listeners,
            self._file.digest,
            pins,
            *issuer,
            self._inbound_credentials,
        )

    def _issuer(self, troubles: list[Trouble]) -> tuple[Servers, Credentials]:
        issuer = self.settings.issuer
        try:
            self._issuer_credentials = credentials.for_issuer(issuer) if issuer else Credentials()
        except InputError as error:
            if not self._issuer_credentials.client:
                troubles.append(Trouble(Code.CREDENTIALS_REFUSED, f"{error} (guests get no identity tokens)"))
                return (), self._issuer_credentials
            troubles.append(Trouble(Code.CREDENTIALS_REFUSED, f"{error} (the last good ones stay in force)"))
        return _servers_of(self._issuer_endpoints(), self._addresses), self._issuer_credentials

    def _listeners(self, troubles: list[Trouble]) -> tuple[Listener, ...]:
        earlier, self._credentials = self._credentials, {}
        listeners, read = [], set()
        for channel, from_api in self._channels:
            key = channel.secret_names, channel.tls, channel.tls_ca, channel.tls_client_cert
            try:
                if key not in read:
                    self._credentials[key] = credentials.for_channel(channel, self.settings.secrets_dir)
                    read.add(key)
            except InputError as error:
                outcome = "the last good one stays in force" if key in earlier else "the channel is closed"
                message = f"channel {channel.name!r}: {error} ({outcome})"
                troubles.append(Trouble(Code.CREDENTIALS_REFUSED, message, channel.name))
                if key not in earlier:
                    continue
                self._credentials[key] = earlier[key]
            servers = _servers_of(channel.backends, self._addresses)
            listeners.append(Listener(channel, from_api, self._credentials[key], servers))
        return tuple(listeners)


def _servers_of(endpoints: Iterable[Endpoint], addresses: Addresses) -> Servers:
    return tuple(
        (endpoint, Endpoint(address, endpoint.port))
        for endpoint in endpoints
        for address in (addresses.get(endpoint.host, ()) if endpoint.is_name else [endpoint.host])
    )
