"""Keep the agent's own judgement of its host current, for the log, the metrics and Neutron."""
