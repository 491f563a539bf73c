"""Read the options, and the files that they name."""
