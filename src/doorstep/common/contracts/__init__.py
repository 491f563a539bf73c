"""All that two processes agree on is here: paths, identities, tables, reports, trouble codes and records."""
