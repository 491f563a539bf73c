"""Have OVN's DHCP announce the resolver and the time server, on the networks where those channels are open.

Only the Northbound rows are edited, and never a field of the tenant's. Doorstep's address goes before the servers that
Neutron has put there, which a guest on a host without Doorstep goes on to.
"""

from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

from neutron.db.extra_dhcp_opt.models import ExtraDhcpOpt
from neutron.db.models_v2 import DNSNameServer, Port, Subnet

from doorstep.common.model.addresses import METADATA_V4
from doorstep.neutron.server import definitions, openings
from doorstep.neutron.server.tables import ChannelRow

TABLE = "DHCP_Options"
# This key of a row's external_ids lists the options that Doorstep has added its address to.
ANNOUNCED_KEY = "doorstep:announced"
# The stored form of a channel has this only if it is announced.
ANNOUNCES = '"announce":true'
_OPTIONS = {"resolver": "dns_server", "time server": "ntp_server"}
_TENANTS_NAMES = {"dns_server": ("dns-server", "dns_server", "6"), "ntp_server": ("ntp-server", "ntp_server", "42")}


@dataclass(frozen=True)
class Wanted:
    # Each subnet in question maps to the options to announce in. If `is_complete`, no other subnet has any.
    subnets: Mapping[str, Set[str]]
    is_complete: bool
    # A tenant has chosen each of these options itself, for a subnet or for a port.
    chosen: Set[tuple[str, str]]


def read(context: Any, network_ids: Collection[str], subnet_ids: Collection[str], is_complete: bool) -> Wanted:
    rows = context.session.query(ChannelRow).filter(ChannelRow.settings.contains(ANNOUNCES))
    options = {row.id: option for row in rows if (option := _OPTIONS.get(definitions.parsed(row).announces))}
    query = context.session.query(Subnet.id, Subnet.network_id).filter(Subnet.ip_version == 4)
    if not is_complete:
        query = query.filter(Subnet.network_id.in_(network_ids) | Subnet.id.in_(subnet_ids))
    networks = dict(query.all())
    opened = openings.by_network(context, None if is_complete else set(networks.values())) if options else {}
    subnets = {
        key: {options[each] for each in opened.get(value, ()) if each in options} for key, value in networks.items()
    }
    resolvers = context.session.query(DNSNameServer.subnet_id)
    own = context.session.query(ExtraDhcpOpt.port_id, ExtraDhcpOpt.opt_name).filter(ExtraDhcpOpt.ip_version == 4)
    if not is_complete:
        resolvers = resolvers.filter(DNSNameServer.subnet_id.in_(networks))
        own = own.join(Port, Port.id == ExtraDhcpOpt.port_id).filter(Port.network_id.in_(networks.values()))
    chosen = {(row.subnet_id, "dns_server") for row in resolvers}
    chosen |= {(key, option) for key, name in own for option, names in _TENANTS_NAMES.items() if name in names}
    return Wanted(subnets, is_complete, chosen)


def edits(row: Any, wanted: Wanted) -> Iterator[tuple[str, str, str | None]]:
    """Yield each column, key and value that the row is to have."""
    ids = row.external_ids
    if (subnet_id := ids.get("subnet_id")) not in wanted.subnets and not wanted.is_complete:
        return
    before, after = ids.get(ANNOUNCED_KEY, "").split(), []
    for option in _OPTIONS.values():
        if not wanted.chosen.isdisjoint((owner, option) for owner in (subnet_id, ids.get("port_id"))):
            continue
        present = row.options.get(option, "").strip("{}").replace(",", " ").split()
        servers = present[1:] if option in before and present[:1] == [METADATA_V4] else present
        if option in wanted.subnets.get(subnet_id, ()) and METADATA_V4 not in servers:
            servers = [METADATA_V4, *servers]
            after.append(option)
        if servers != present:
            yield "options", option, f"{{{', '.join(servers)}}}" if servers else None
    if after != before:
        yield "external_ids", ANNOUNCED_KEY, " ".join(after) or None
