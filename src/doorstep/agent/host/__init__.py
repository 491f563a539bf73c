"""Each module here makes one part of the host match the plan."""
