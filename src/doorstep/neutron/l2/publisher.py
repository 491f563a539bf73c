"""The extension's loop: read the switch, work out each port's facts, and write those that differ.

Every event only asks for another pass. A port whose facts cannot be worked out keeps those that it
has, and so does all that Neutron has not been heard on since the agent started.
"""

import dataclasses
import uuid
from typing import Any

from doorstep.errors import InputError
from doorstep.model import records
from doorstep.neutron.l2.facts import FactFinder
from doorstep.neutron.l2.feed import ChannelFeed, Channels
from doorstep.neutron.l2.gateways import Gateways
from doorstep.neutron.l2.hold import Hold
from doorstep.neutron.l2.switch import Plug, Switch
from doorstep.neutron.worker import Worker


class Publisher:
    def __init__(self, switch: Switch, cache: Any, hold: Hold) -> None:
        self._switch = switch
        self._hold = hold
        self._passes: Worker[None] = Worker("write the ports' facts", lambda _: self._publish())
        self._gateways = Gateways(self.refresh)
        self._finder = FactFinder(cache, self._gateways)
        self._feed = ChannelFeed(self.refresh, self._reconnected)

    def start(self) -> None:
        self._switch.watch(self.refresh)
        self._gateways.start()
        self._feed.start()
        self.refresh()

    def refresh(self) -> None:
        self._passes.add(None)

    def cache_changed(self, _resource: str, _event: str, _trigger: Any, payload: Any) -> None:
        # The agent hears of every port in the cloud.
        if self._finder.depends_on(payload.resource_id):
            self.refresh()

    def _reconnected(self) -> None:
        self._gateways.doubt_all()
        self.refresh()

    def _publish(self) -> None:
        self._hold.begin_pass()
        contents = self._switch.read()
        channels = self._feed.latest
        edits: dict[uuid.UUID, str | None] = {}
        unready: set[str] = set()
        network_ids: set[str] = set()
        failure: Exception | None = None
        with self._finder.one_pass(contents.trunks):
            for plug in contents.plugs:
                stored = _stored_facts(plug)
                if stored and stored.origin != "neutron":
                    continue
                try:
                    facts = self._finder.facts(plug.port_id)
                except Exception as error:
                    failure, facts = error, stored
                    unready.add(plug.port_id)
                encoded = records.encode_facts(_with_channels(facts, stored, channels)) if facts else None
                if encoded != plug.facts:
                    edits[plug.row] = encoded
                if facts and encoded:
                    network_ids.add(facts.network_id)
                    lacks_channels = channels and facts.network_id not in channels.open
                    if lacks_channels or plug.receipt != records.receipt(encoded):
                        unready.add(plug.port_id)
        self._feed.follow(network_ids, has_served=contents.channels is not None)
        self._gateways.keep_only(network_ids)
        definitions = channels.record if channels and channels.record != contents.channels else None
        if edits or definitions:
            self._switch.write(edits, definitions)
        self._hold.end_pass(unready, {plug.receipt for plug in contents.plugs if plug.receipt})
        if failure:
            raise failure


def _stored_facts(plug: Plug) -> records.PortFacts | None:
    try:
        return records.decode_facts(plug.facts) if plug.facts else None
    except InputError:
        return None


def _with_channels(
    facts: records.PortFacts, stored: records.PortFacts | None, channels: Channels | None
) -> records.PortFacts:
    if channels and facts.network_id in channels.open:
        return dataclasses.replace(facts, channels=channels.open[facts.network_id])
    if stored and stored.network_id == facts.network_id:
        return dataclasses.replace(facts, channels=stored.channels)
    return facts
