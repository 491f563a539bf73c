"""The privileged process: watches the sources, plans, and applies the difference."""
