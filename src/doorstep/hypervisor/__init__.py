"""The agent, the responder and the commands all touch these parts of a hypervisor."""
