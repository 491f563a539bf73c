"""These exceptions say why the API refuses a request. Each base class decides the status code."""

from neutron_lib import exceptions


class InvalidChannel(exceptions.BadRequest):
    message = "Invalid input for %(key)s: %(cause)s."


class InvalidPolicy(exceptions.BadRequest):
    message = "Invalid input for metadata_policy: %(cause)s."


class ChannelNotFound(exceptions.NotFound):
    message = "Channel %(id)s could not be found."


class ChannelNameTaken(exceptions.Conflict):
    message = "Channel %(id)s is already named %(name)s."


class ChannelsClash(exceptions.Conflict):
    message = "Channels %(one)s and %(other)s both have %(wanted)s, so they cannot both be open on %(where)s."


class ChannelAgreedTo(exceptions.Conflict):
    message = "Channel %(name)s is open on networks whose owners have not agreed to that port being reached in guests."


class TooManyPorts(exceptions.Conflict):
    message = "The channels would have more than %(limit)s ports together, which is the limit."


class TooManyChannels(exceptions.Conflict):
    message = "There are already %(limit)s channels, which is the limit."


class ChannelInUse(exceptions.InUse):
    message = (
        "Channel %(name)s is open on %(count)s network(s). "
        "Disable it there, or withdraw its offers to close it everywhere."
    )


class ChannelNotOffered(exceptions.Conflict):
    message = "Channel %(name)s is not offered to project %(project_id)s, which owns the network."


class HostNotFound(exceptions.NotFound):
    message = "Host %(host)s could not be found."
