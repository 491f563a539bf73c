"""Real servers and clients of the kinds that operators carry on channels."""
