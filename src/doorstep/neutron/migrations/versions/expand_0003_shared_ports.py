"""Let channels share a port, and be mandatory. An older server checks ports by itself, so it can stay up."""

import sqlalchemy as sa
from alembic import op

revision = "doorstep_expand_0003"
down_revision = "doorstep_expand_0002"


def upgrade() -> None:
    with op.batch_alter_table("doorstep_channels") as table:
        table.drop_constraint("uniq_doorstep_channels0transport0port", type_="unique")
        table.add_column(sa.Column("mandatory", sa.Boolean, nullable=False, server_default=sa.false()))
