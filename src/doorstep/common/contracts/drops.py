"""How br-doorstep keeps count of the frames for a metadata address that get no answer."""

from enum import IntEnum

# The switch learns a note here for each port and fate, and forgets it after this long without such a frame.
NOTES_TABLE, NOTE_SECONDS = 3, 300
# A note matches the number of the port's link-local slot in the first of these, and the fate in the second.
PORT_REGISTER, FATE_REGISTER = "reg1", "reg2"
# The flow that drops frames for a reason has this cookie plus the reason.
DROP_COOKIE, DROP_COOKIE_MASK = 0x100, 2**64 - 0x100
# The flows that count the connections which guests have forwarded have this cookie.
FORWARDED_COOKIE = 0x200


class Drop(IntEnum):
    """Each name, in lower case, is a value of the metric's `reason`."""

    # Neither the MAC nor the address is that of a port that is served.
    UNKNOWN_PORT = 1
    # The frame came from a served port, but its address is not one of that VM's.
    FOREIGN_ADDRESS = 2
    # The address is a port's, but this is neither TCP nor a ping, and the MAC is not that port's.
    FOREIGN_MAC = 3
    VLAN_TAG = 4


class Handshake(IntEnum):
    """TCP that passes leaves these notes."""

    # It came from a MAC that is not the port's.
    BEGUN = 16
    COMPLETED = 17
    # The guest forwarded it, as it would for a container.
    FORWARDED = 18
