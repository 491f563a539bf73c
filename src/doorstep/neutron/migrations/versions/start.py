"""The expand and contract branches grow from this empty revision."""

revision = "doorstep_start"
down_revision = None


def upgrade() -> None:
    pass
