"""The agent is the privileged process. It watches the sources, plans, and applies the difference."""
