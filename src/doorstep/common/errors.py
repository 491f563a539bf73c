"""Each of these errors has a message of one line that an operator can act on."""


class DoorstepError(Exception):
    """The user sees this without a traceback."""


class InputError(DoorstepError):
    """An option, file or database record cannot be used."""


class HostError(DoorstepError):
    """A part of the host refused or failed an operation; trying again may work."""
