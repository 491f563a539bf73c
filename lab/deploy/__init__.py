"""Deploy Doorstep as an operator would, on Debian 13 hosts that boot with systemd. See `./run deploy --help`."""
