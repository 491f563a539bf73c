"""Record which channels are open on which networks. Every function runs inside its caller's transaction.

An offer lets a project open a channel, and an opening says that it is open on one of that project's networks.
Opening a channel takes a shared lock on it, and changing it an exclusive one, so a withdrawal misses no opening.
"""

from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa
from neutron.db.models_v2 import Network
from sqlalchemy import orm

from doorstep.neutron.server import api, definitions, refusals
from doorstep.neutron.server.tables import ChannelRow, OfferRow, OpeningRow


def offered_to(project: Any) -> Any:
    """Return the SQL condition that a channel is offered to `project`, which is an ID or a column of IDs."""
    named = sa.exists().where(OfferRow.channel_id == ChannelRow.id, OfferRow.target_project == project)
    return sa.or_(ChannelRow.shared == sa.true(), named.correlate_except(OfferRow))


def of_network(network: Network) -> list[str]:
    return sorted(opening.channel_id for opening in network.doorstep_openings)


def by_network(context: Any, network_ids: Collection[str] | None) -> dict[str, list[str]]:
    """Return the IDs of the channels open on these networks, or on all. Leave out networks that have none."""
    # Offers are checked again because a Galera cluster's locks do not reach across its nodes.
    query = _with_owners(context).filter(offered_to(Network.project_id)).order_by(OpeningRow.channel_id)
    if network_ids is not None:
        query = query.filter(OpeningRow.network_id.in_(network_ids))
    opened: dict[str, list[str]] = {}
    for network_id, channel_id in query:
        opened.setdefault(network_id, []).append(channel_id)
    return opened


def open_defaults(context: Any, network: Network) -> None:
    _store(context, network, _offered_with(context, network, ChannelRow.is_default | ChannelRow.mandatory))


def replace(context: Any, network: Network, channel_ids: Collection[str]) -> None:
    wanted = {channel_id.lower() for channel_id in channel_ids}
    for channel_id in sorted(wanted - _lock_offered(context, wanted, network.project_id)):
        # A tenant cannot tell a channel that is not offered to it from one that does not exist.
        channel = context.session.get(ChannelRow, channel_id) if context.is_admin else None
        if channel is None:
            raise refusals.ChannelNotFound(id=channel_id)
        raise refusals.ChannelNotOffered(name=channel.name, project_id=network.project_id)
    _store(context, network, wanted | _offered_with(context, network, ChannelRow.mandatory))


def open_where_offered(context: Any, channel_id: str) -> set[str]:
    """Open the channel on each network of the projects that it is offered to, and return those where that is new."""
    is_open = sa.exists().where(OpeningRow.network_id == Network.id, OpeningRow.channel_id == channel_id)
    query = context.session.query(Network.id).join(ChannelRow, ChannelRow.id == channel_id)
    query = query.filter(Network.project_id != "", offered_to(Network.project_id), ~is_open)
    network_ids = {row.id for row in query.with_for_update(read=True)}
    if rows := [{"network_id": each, "channel_id": channel_id} for each in network_ids]:
        context.session.execute(sa.insert(OpeningRow.__table__), rows)
    return network_ids


def place_of_both(context: Any, one: ChannelRow, other: ChannelRow) -> str | None:
    """Name a network that has both channels, or that would as soon as it was made."""
    second = orm.aliased(OpeningRow)
    query = context.session.query(OpeningRow.network_id).join(second, second.network_id == OpeningRow.network_id)
    if (
        found := query.filter(OpeningRow.channel_id == one.id, second.channel_id == other.id)
        .with_for_update(read=True)
        .first()
    ):
        return f"network {found.network_id}"
    ours, theirs = ({each.target_project for each in row.offers} for row in (one, other))
    has_common_project = ours & theirs or (one.shared and (other.shared or theirs)) or (other.shared and ours)
    open_by_themselves = all(row.is_default or row.mandatory for row in (one, other))
    return "a new network" if has_common_project and open_by_themselves else None


def close_where_not_offered(context: Any, channel_id: str) -> set[str]:
    """Close the channel where it is no longer offered, and return those networks."""
    query = _with_owners(context).filter(ChannelRow.id == channel_id, ~offered_to(Network.project_id))
    network_ids = {row.network_id for row in query}
    # One statement covers all the networks, so their revision numbers stay as they are.
    closed = OpeningRow.channel_id == channel_id, OpeningRow.network_id.in_(network_ids)
    context.session.execute(sa.delete(OpeningRow.__table__).where(*closed))
    return network_ids


def filter_networks(query: Any, filters: Mapping[str, Any]) -> Any:
    """Serve GET /networks?external_service_channels=ID."""
    if channel_ids := filters.get(api.NETWORK_ATTRIBUTE):
        return query.filter(Network.doorstep_openings.any(OpeningRow.channel_id.in_(channel_ids)))
    return query


def _with_owners(context: Any) -> Any:
    return (
        context.session.query(OpeningRow.network_id, OpeningRow.channel_id)
        .join(Network, Network.id == OpeningRow.network_id)
        .join(ChannelRow, ChannelRow.id == OpeningRow.channel_id)
    )


def _offered_with(context: Any, network: Network, flag: Any) -> set[str]:
    # Neutron's internal networks, such as those of HA routers, have no project and no guests.
    if not network.project_id:
        return set()
    flagged = context.session.query(ChannelRow.id).filter(flag == sa.true()).with_for_update(read=True)
    return _lock_offered(context, [row.id for row in flagged], network.project_id)


def _lock_offered(context: Any, channel_ids: Collection[str], project_id: str) -> set[str]:
    """Lock the channels, and return those that are offered to the project now, not when the transaction began."""
    if not channel_ids:
        return set()
    channels = context.session.query(ChannelRow.id, ChannelRow.shared).filter(ChannelRow.id.in_(channel_ids))
    shared = {row.id for row in channels.with_for_update(read=True) if row.shared}
    offers = context.session.query(OfferRow.channel_id).filter(
        OfferRow.channel_id.in_(channel_ids), OfferRow.target_project == project_id
    )
    return shared | {row.channel_id for row in offers.with_for_update(read=True)}


def _store(context: Any, network: Network, channel_ids: set[str]) -> None:
    present = {opening.channel_id: opening for opening in network.doorstep_openings}
    if len(channel_ids) > 1:
        rows = context.session.query(ChannelRow).filter(ChannelRow.id.in_(channel_ids)).with_for_update(read=True)
        definitions.refuse_clashes(map(definitions.parsed, rows.order_by(ChannelRow.name)), "one network")
    for channel_id in present.keys() - channel_ids:
        # Deleted before it is unlinked: that is how Neutron finds the network whose revision to raise.
        context.session.delete(present[channel_id])
    for channel_id in channel_ids - present.keys():
        context.session.add(OpeningRow(network_id=network.id, channel_id=channel_id))
    context.session.flush()
    context.session.expire(network, ["doorstep_openings"])
