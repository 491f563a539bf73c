"""Keep channels in Neutron's database. Every function runs inside its caller's transaction."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from neutron_lib.db import model_query
from oslo_db import exception as db_exceptions
from oslo_utils import uuidutils

from doorstep.common.contracts import records
from doorstep.common.model.channel_parser import MAX_CHANNELS, MAX_PORTS, ChannelError, parse_channel
from doorstep.common.model.channels import EVERYONE
from doorstep.common.model.clashes import Claims
from doorstep.neutron.server import api, definitions, openings, refusals
from doorstep.neutron.server.tables import ChannelRow, OfferRow, OpeningRow


def describe(row: ChannelRow) -> dict[str, Any]:
    """Return the channel as the API shows it to an admin."""
    return {
        "id": row.id,
        "project_id": row.project_id,
        "tenant_id": row.project_id,
        **api.SETTINGS,
        **definitions.of_row(row),
        "shared": row.shared,
        "projects": sorted(offer.target_project for offer in row.offers),
        "is_default": row.is_default,
        "mandatory": row.mandatory,
    }


def published(context: Any) -> str:
    """Return all definitions, as the record that hosts read."""
    rows = context.session.query(
        ChannelRow.id, ChannelRow.name, ChannelRow.protocol, ChannelRow.port, ChannelRow.settings, ChannelRow.shared
    )
    offer = {"projects": [EVERYONE]}
    return records.encode_channels({row.id: definitions.of_row(row) | (offer if row.shared else {}) for row in rows})


def find(context: Any, channel_id: str, lock: bool = False) -> ChannelRow:
    query = context.session.query(ChannelRow).filter(ChannelRow.id == channel_id, _visible(context))
    row: ChannelRow | None = (query.with_for_update() if lock else query).one_or_none()
    if row is None:
        raise refusals.ChannelNotFound(id=channel_id)
    return row


def search(
    context: Any, filters: Mapping[str, Any], sorts: Any, limit: int | None, marker: str | None, reverse: bool
) -> list[ChannelRow]:
    # Neutron's own scoping knows owners but not offers, so it is given the visible IDs instead.
    visible = context.session.query(ChannelRow.id).filter(_visible(context))
    if "id" in filters:
        visible = visible.filter(ChannelRow.id.in_(filters["id"]))
    query = model_query.get_collection_query(
        context.elevated(),
        ChannelRow,
        filters={**filters, "id": [row.id for row in visible]},
        sorts=sorts,
        limit=limit,
        marker_obj=find(context, marker) if limit and marker else None,
        page_reverse=reverse,
    )
    return list(query)[:: -1 if limit and reverse else 1]


def create(context: Any, fields: Mapping[str, Any]) -> tuple[ChannelRow, set[str]]:
    """Return the channel, and the networks on which it has been opened."""
    # The lock comes first, since a transaction's first plain read fixes what all its later ones see.
    if len(context.session.query(ChannelRow).with_for_update().all()) >= MAX_CHANNELS:
        raise refusals.TooManyChannels(limit=MAX_CHANNELS)
    row = ChannelRow(id=uuidutils.generate_uuid(), project_id=fields["project_id"])
    return row, _save(context, row, fields)


def update(context: Any, row: ChannelRow, changes: Mapping[str, Any]) -> set[str]:
    """Apply the changes, and return the networks on which they opened or closed the channel."""
    return _save(context, row, {**describe(row), **changes})


def delete(context: Any, row: ChannelRow) -> None:
    if count := _openings(context, row):
        raise refusals.ChannelInUse(name=row.name, count=count)
    context.session.delete(row)


def _openings(context: Any, row: ChannelRow) -> int:
    return int(context.session.query(OpeningRow).filter(OpeningRow.channel_id == row.id).count())


def _visible(context: Any) -> Any:
    sees_all = context.is_admin or getattr(context, "has_global_access", False)
    return sa.true() if sees_all else openings.offered_to(context.project_id)


def _save(context: Any, row: ChannelRow, fields: Mapping[str, Any]) -> set[str]:
    if isinstance(fields["projects"], list) and EVERYONE in map(str.strip, map(str, fields["projects"])):
        raise refusals.InvalidChannel(key="projects", cause="set shared to offer a channel to all projects")
    keys = {key: fields[key] for key in ("protocol", "port", "projects", *api.SETTINGS)}
    try:
        channel = parse_channel(fields["name"], keys, row.id)
    except ChannelError as error:
        raise refusals.InvalidChannel(key=error.key, cause=error.cause) from None

    for key in ("mandatory", "is_default"):
        if fields[key] and channel.is_inbound:
            raise refusals.InvalidChannel(key=key, cause="only a network's owner can open an inbound channel")
    before = definitions.parsed(row) if row.settings else None
    if (
        before
        and channel.is_inbound
        and (before.is_inbound, before.port) != (True, channel.port)
        and _openings(context, row)
    ):
        raise refusals.ChannelAgreedTo(name=row.name)
    others = context.session.query(ChannelRow).filter(ChannelRow.id != row.id)
    if other := others.filter_by(name=channel.name).first():
        raise refusals.ChannelNameTaken(id=other.id, name=other.name)
    # The lock keeps two edits that clash from passing each other.
    known = [definitions.parsed(each) for each in others.with_for_update()]
    if len({socket for each in (channel, *known) for socket in each.sockets}) > MAX_PORTS:
        raise refusals.TooManyPorts(limit=MAX_PORTS)

    # Only what was set is kept, so that the rest follows the defaults.
    settings = {key: getattr(channel, key) for key in api.SETTINGS if keys[key] and getattr(channel, key)}
    settings["backends"] = [str(backend) for backend in channel.backends]
    if not channel.is_inbound:
        # An older agent refuses a channel with a key that it does not know.
        settings.pop("direction", None)
    if "headers" in settings:
        settings["headers"] = keys["headers"]
    row.name, row.protocol, row.port = channel.name, channel.protocol, channel.port
    row.transport = channel.transport
    row.settings = records.encode({"settings": settings})
    row.shared, row.is_default, row.mandatory = fields["shared"], fields["is_default"], fields["mandatory"]
    # The database compares IDs without regard to case.
    kept = {offer.target_project.lower(): offer for offer in row.offers}
    wanted = {project.lower(): project for project in channel.projects}
    row.offers = [kept.get(folded) or OfferRow(target_project=project) for folded, project in wanted.items()]
    context.session.add(row)
    try:
        context.session.flush()
    except db_exceptions.DBDuplicateEntry as error:
        # Another request took the name meanwhile. The next attempt names it.
        raise db_exceptions.RetryRequest(error) from None
    changed = openings.close_where_not_offered(context, row.id)
    changed |= openings.open_where_offered(context, row.id) if row.mandatory else set()
    claims = Claims()
    claims.take(channel)
    for rival in filter(claims.clash, known):
        if where := openings.place_of_both(context, row, context.session.get(ChannelRow, rival.id)):
            definitions.refuse_clashes([rival, channel], where)
    return changed
