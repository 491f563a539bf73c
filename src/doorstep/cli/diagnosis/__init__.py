"""Find out whether guests are served, and why not. Nothing here changes the host."""
