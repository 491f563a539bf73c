"""Options, and the files that Doorstep keeps under state_path."""
