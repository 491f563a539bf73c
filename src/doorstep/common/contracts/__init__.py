"""All that two processes agree on: paths, identities, tables, reports, trouble codes and records. No I/O."""
