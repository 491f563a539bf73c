"""Real virtual machines and real guest software for the lab."""
