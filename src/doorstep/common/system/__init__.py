"""The parts of a hypervisor that the agent, the responder and the commands all touch."""
