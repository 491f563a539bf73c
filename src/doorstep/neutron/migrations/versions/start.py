"""The root that the expand and contract branches grow from."""

revision = "doorstep_start"
down_revision = None


def upgrade() -> None:
    pass
