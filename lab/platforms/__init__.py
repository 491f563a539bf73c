"""The platforms that Doorstep is tested on, besides the machine's own. docs/platforms.md lists them."""
