"""Alembic runs this file to reach Neutron's database."""

from alembic import context
from oslo_db.sqlalchemy import engines

# Doorstep's history is kept apart from Neutron's.
VERSION_TABLE = "alembic_version_doorstep"


def _migrate(**target: object) -> None:
    context.configure(version_table=VERSION_TABLE, **target)
    with context.begin_transaction():
        context.run_migrations()


database = context.config.neutron_config.database
if not context.is_offline_mode():
    engine = engines.create_engine(database.connection)
    with engine.begin() as connection:
        _migrate(connection=connection)
    engine.dispose()
elif database.connection:
    _migrate(url=database.connection)
else:
    _migrate(dialect_name=database.engine)
