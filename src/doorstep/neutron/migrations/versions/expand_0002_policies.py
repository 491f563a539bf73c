"""Add the metadata policies of networks and ports."""

import sqlalchemy as sa
from alembic import op

revision = "doorstep_expand_0002"
down_revision = "doorstep_expand_0001"


def upgrade() -> None:
    for owner in ("network", "port"):
        reference = sa.ForeignKey(f"{owner}s.id", ondelete="CASCADE")
        op.create_table(
            f"doorstep_{owner}_policies",
            sa.Column(f"{owner}_id", sa.String(36), reference, primary_key=True),
            sa.Column("record", sa.String(1024), nullable=False),
            mysql_engine="InnoDB",
        )
