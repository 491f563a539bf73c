"""Declare br-doorstep's pipeline: its tables, registers, stages, priorities and cookies.

The agent installs all its flows in table 0, so that one bundle replaces them and one count checks them. A frame that
needs another look-up goes through that table again, with its stage in a register. The switch learns the other tables.
"""

from enum import IntEnum, StrEnum


class Table(IntEnum):
    # This says who last solicited the gateway, and so gets the advertisement.
    ASKERS = 1
    # On the ovs driver, this has the MAC that last used each slot's address.
    MACS = 2
    # This has a note for each port and fate, for NOTE_SECONDS after the last such frame.
    NOTES = 3


class Register(StrEnum):
    STAGE = "reg0"
    # This names the port by the number of its link-local slot.
    PORT = "reg1"
    # This is a Drop or a Handshake.
    FATE = "reg2"
    NIC = "reg3"
    SLOT = "reg4"
    # This names the port that sent a frame with another port's address, if it is a local one.
    IMPOSTOR = "reg5"
    OUTPUT = "reg6"
    VM = "metadata"


class Stage(IntEnum):
    """A request with its port's own MAC and address goes straight to the last."""

    SENDER = 1
    ADDRESS = 2
    PROTOCOL = 3
    REPLY = 4
    LEAVING = 5


class Priority(IntEnum):
    """These are for a frame that has no stage yet."""

    GATEWAY = 400
    NEIGHBOURS = 300
    OTHER_NEIGHBOURS = 250
    FIXED_ADDRESS = 200
    ANY_LINK_LOCAL = 100
    FIRST_STAGE = 10


class Rank(IntEnum):
    """These are the priorities within a stage. Every stage has a flow at the lowest, which is above any Priority."""

    TAGGED = 1006
    NEAR = 1005
    BY_NETWORK = 1004
    FAR = 1003
    FOUND = 1002
    LAST_RESORT = 1001
    OTHERWISE = 1000


NOTE_SECONDS = 300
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
    # This is a datagram with one port's address and another VM's MAC, or is not TCP, UDP or ICMP at all.
    FOREIGN_MAC = 3
    VLAN_TAG = 4


class Handshake(IntEnum):
    """TCP that passes leaves these notes."""

    # It came from a MAC that is not the port's.
    BEGUN = 16
    COMPLETED = 17
    # The guest forwarded it, as it would for a container.
    FORWARDED = 18
