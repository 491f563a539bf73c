"""Each module is one run: a story of an operator's, told as steps that guests watch."""
