"""Alembic migrations, run by `neutron-db-manage --subproject doorstep`."""
