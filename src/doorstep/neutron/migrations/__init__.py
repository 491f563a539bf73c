"""`neutron-db-manage --subproject doorstep` runs these Alembic migrations."""
