"""Add channels, their offers to projects, and their openings on networks."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "doorstep_expand_0001"
down_revision = "doorstep_start"
branch_labels = ("expand",)


def upgrade() -> None:
    op.create_table(
        "doorstep_channels",
        sa.Column("id", sa.String(36), primary_key=True),
        sa.Column("project_id", sa.String(255)),
        sa.Column("name", sa.String(63), nullable=False),
        sa.Column("protocol", sa.String(8), nullable=False),
        sa.Column("transport", sa.String(8), nullable=False),
        sa.Column("port", sa.Integer, nullable=False),
        sa.Column("settings", sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql"), nullable=False),
        sa.Column("shared", sa.Boolean, nullable=False),
        sa.Column("is_default", sa.Boolean, nullable=False),
        sa.UniqueConstraint("name", name="uniq_doorstep_channels0name"),
        sa.UniqueConstraint("transport", "port", name="uniq_doorstep_channels0transport0port"),
        mysql_engine="InnoDB",
    )
    op.create_table(
        "doorstep_offers",
        sa.Column(
            "channel_id",
            sa.String(36),
            sa.ForeignKey("doorstep_channels.id", ondelete="CASCADE"),
            primary_key=True,
        ),
        sa.Column("target_project", sa.String(255), primary_key=True),
        mysql_engine="InnoDB",
    )
    op.create_table(
        "doorstep_openings",
        sa.Column("network_id", sa.String(36), sa.ForeignKey("networks.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("channel_id", sa.String(36), sa.ForeignKey("doorstep_channels.id"), primary_key=True),
        mysql_engine="InnoDB",
    )
