"""Open the contract branch, which neutron-db-manage requires. There is nothing to remove yet."""

revision = "doorstep_contract_0001"
down_revision = "doorstep_start"
branch_labels = ("contract",)


def upgrade() -> None:
    pass
