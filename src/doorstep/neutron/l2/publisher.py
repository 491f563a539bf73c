"""Read the switch, work out each port's facts, and write those that differ. This is the extension's loop.

Every event only asks for another pass. A port whose facts cannot be worked out keeps those that it
has. A port also keeps its channels, policies and gateways until Neutron has first answered about them.
"""

import dataclasses
import functools
import uuid
from typing import Any

import oslo_messaging

from doorstep.common.contracts import records
from doorstep.common.contracts.records import PortFacts
from doorstep.common.errors import InputError
from doorstep.neutron.l2.facts import FactFinder
from doorstep.neutron.l2.feed import ChannelFeed, FetchedChannels
from doorstep.neutron.l2.hold import Hold
from doorstep.neutron.l2.local_ovsdb import LocalOvsdb
from doorstep.neutron.l2.policies import Policies, with_policies
from doorstep.neutron.l2.unused_gateways import UnusedGateways
from doorstep.neutron.work_queue import WorkQueue

# A pass meets mostly the same records as the one before.
_REMEMBERED_RECORDS = 2048


class Publisher:
    def __init__(self, ovsdb: LocalOvsdb, cache: Any, hold: Hold) -> None:
        self._ovsdb = ovsdb
        self._hold = hold
        self._passes: WorkQueue[None] = WorkQueue("write the ports' facts", lambda _: self._publish())
        self._gateways = UnusedGateways(self.refresh)
        self._finder = FactFinder(cache, self._gateways)
        self._feed = ChannelFeed(self.refresh, self._gateways.recheck_all)

    def start(self) -> None:
        self._ovsdb.watch(self.refresh)
        self._gateways.start()
        self._feed.start()
        self.refresh()

    def refresh(self) -> None:
        self._passes.add(None)

    def cache_changed(self, _resource: str, _event: str, _trigger: Any, payload: Any) -> None:
        # The agent hears of every port in the cloud.
        if self._finder.depends_on(payload.resource_id):
            self.refresh()

    def _publish(self) -> None:
        self._hold.begin_pass()
        contents = self._ovsdb.read()
        channels = self._feed.latest
        edits: dict[uuid.UUID, str | None] = {}
        unready: set[str] = set()
        network_ids: set[str] = set()
        port_ids: set[str] = set()
        policies = channels.policies if channels else Policies((), {})
        has_plugin = channels is not None or contents.channels is not None
        failures: list[Exception] = []
        with self._finder.one_pass(contents.trunks):
            for row in contents.ports:
                stored = _stored_facts(row.facts)
                if stored and stored.origin != "neutron":
                    continue
                facts, is_final = self._facts(row.port_id, stored, failures)
                if facts:
                    network_ids.add(facts.network_id)
                    port_ids.add(facts.port_id)
                    facts = with_policies(_with_channels(facts, stored, channels), stored, policies, has_plugin)
                    is_final &= (channels is None or facts.network_id in channels.open) and not facts.awaits_policy
                encoded = _encode(facts) if facts else None
                if encoded != row.facts:
                    edits[row.key] = encoded
                if not is_final or (encoded and row.acknowledgement != records.acknowledgement(encoded)):
                    unready.add(row.port_id)
        self._feed.follow(network_ids, port_ids, has_served=contents.channels is not None)
        self._gateways.keep_only(network_ids)
        host_keys = {records.CHANNELS_KEY: channels.record} if channels and channels.record != contents.channels else {}
        if edits or host_keys:
            self._ovsdb.write(edits, host_keys)
        without_device = {row.port_id for row in contents.ports if not row.has_device}
        acknowledgements = {row.acknowledgement for row in contents.ports if row.acknowledgement}
        self._hold.end_pass(unready, without_device, acknowledgements)
        if failures:
            raise failures[0]

    def _facts(
        self, port_id: str, stored: PortFacts | None, failures: list[Exception]
    ) -> tuple[PortFacts | None, bool]:
        """Return the port's facts without its channels, and whether all of them are known."""
        # Where Neutron has not answered for one port, waiting again for each other only delays the write.
        if failures and isinstance(failures[-1], oslo_messaging.MessagingTimeout):
            return stored, False
        try:
            facts = self._finder.facts(port_id)
            if facts is None:
                return None, True
            gateways = self._finder.unused_gateways(port_id)
        except Exception as error:
            failures.append(error)
            return stored, False
        if gateways is None:
            return dataclasses.replace(facts, unused_gateways=stored.unused_gateways if stored else ()), False
        return dataclasses.replace(facts, unused_gateways=gateways), True


_encode = functools.lru_cache(_REMEMBERED_RECORDS)(records.encode_facts)


@functools.lru_cache(_REMEMBERED_RECORDS)
def _stored_facts(encoded: str | None) -> PortFacts | None:
    try:
        return records.decode_facts(encoded) if encoded else None
    except InputError:
        return None


def _with_channels(facts: PortFacts, stored: PortFacts | None, channels: FetchedChannels | None) -> PortFacts:
    if channels and facts.network_id in channels.open:
        return dataclasses.replace(facts, channels=channels.open[facts.network_id])
    if stored and stored.network_id == facts.network_id:
        return dataclasses.replace(facts, channels=stored.channels)
    return facts
