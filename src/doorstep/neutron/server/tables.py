"""Define the API's tables. A change here needs a migration."""

from typing import Any

import sqlalchemy as sa
from neutron.db import models_v2
from neutron_lib.db import model_base
from sqlalchemy import orm
from sqlalchemy.dialects import mysql


class OfferRow(model_base.BASEV2):
    """A row says that a project may open a channel on its networks."""

    __tablename__ = "doorstep_offers"

    channel_id = sa.Column(sa.String(36), sa.ForeignKey("doorstep_channels.id", ondelete="CASCADE"), primary_key=True)
    target_project = sa.Column(sa.String(255), primary_key=True)


class ChannelRow(model_base.BASEV2, model_base.HasId, model_base.HasProjectNoIndex):
    __tablename__ = "doorstep_channels"
    __table_args__ = (
        sa.UniqueConstraint("name", name="uniq_doorstep_channels0name"),
        model_base.BASEV2.__table_args__,
    )

    name = sa.Column(sa.String(63), nullable=False)
    protocol = sa.Column(sa.String(8), nullable=False)
    transport = sa.Column(sa.String(8), nullable=False)
    port = sa.Column(sa.Integer, nullable=False)
    # The channel model's other keys are a versioned record, so a new key needs no migration.
    settings = sa.Column(sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql"), nullable=False)
    shared = sa.Column(sa.Boolean, nullable=False)
    is_default = sa.Column(sa.Boolean, nullable=False)
    mandatory = sa.Column(sa.Boolean, nullable=False, server_default=sa.false())
    offers = orm.relationship(OfferRow, lazy="selectin", cascade="all, delete-orphan")


class OpeningRow(model_base.BASEV2):
    """A row says that a channel is open on a network."""

    __tablename__ = "doorstep_openings"

    network_id = sa.Column(sa.String(36), sa.ForeignKey("networks.id", ondelete="CASCADE"), primary_key=True)
    channel_id = sa.Column(sa.String(36), sa.ForeignKey("doorstep_channels.id"), primary_key=True)
    # "selectin" loads the openings of a whole listing of networks together.
    network = orm.relationship(
        models_v2.Network,
        load_on_pending=True,
        backref=orm.backref("doorstep_openings", lazy="selectin", cascade="all, delete-orphan"),
    )
    revises_on_change = ("network",)


def _policy_owner(model: type) -> Any:
    # A join costs a listing of ports no further query.
    policy = orm.backref("doorstep_policy", lazy="joined", uselist=False, cascade="delete")
    return orm.relationship(model, load_on_pending=True, backref=policy)


class NetworkPolicyRow(model_base.BASEV2):
    """A row has a network's metadata policy, as the record that hosts read."""

    __tablename__ = "doorstep_network_policies"

    network_id = sa.Column(sa.String(36), sa.ForeignKey("networks.id", ondelete="CASCADE"), primary_key=True)
    record = sa.Column(sa.String(1024), nullable=False)
    owner = _policy_owner(models_v2.Network)
    revises_on_change = ("owner",)


class PortPolicyRow(model_base.BASEV2):
    __tablename__ = "doorstep_port_policies"

    port_id = sa.Column(sa.String(36), sa.ForeignKey("ports.id", ondelete="CASCADE"), primary_key=True)
    record = sa.Column(sa.String(1024), nullable=False)
    owner = _policy_owner(models_v2.Port)
    revises_on_change = ("owner",)
