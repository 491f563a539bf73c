"""The flows for a request that does not come with its port's own MAC and address together.

It may have come through a router, from a bridge or a bond, or by another NIC of the same VM. The
sender and the address are looked up in turn, so the flows grow with the sum of a VM's NICs and
addresses, and not with their product.

| The sender is                        | The gateway sees | The reply goes                              |
|--------------------------------------|------------------|---------------------------------------------|
| A NIC of the VM that has the address | The slot's alias | To that NIC, whose number is in the alias   |
| Anyone else on the address's network | The slot         | To the MAC of the port that has the address |

The second is for OVN alone. On the ovs driver the switch port names the NIC whatever the MAC, so a
reply may safely go to the MAC that last used the address there. Table 2 learns it.

Each look-up is a stage of table 0, named in a register. So the agent still owns just that table,
and a release that has no stages removes them all.
"""

from collections.abc import Iterator, Sequence

from doorstep.agent.plan.flows import STAGE, TO_METADATA, Flow, Link, leave_by, rewrite, to_gateway, translated
from doorstep.agent.plan.nics import Nic
from doorstep.agent.plan.slots import Slot, sources_of
from doorstep.agent.snapshot import Port
from doorstep.common.contracts import drops
from doorstep.common.contracts.devices import MetadataPort
from doorstep.common.contracts.drops import FATE_REGISTER, PORT_REGISTER, Drop, Handshake
from doorstep.common.model.addresses import alias_of, alias_prefix, is_ipv4

_SENDER, _ADDRESS, _PROTOCOL, _REPLY = 1, 2, 3, 4
_VM, _NIC, _SLOT = "metadata", "reg3", "reg4"
# Every stage has a flow at the lowest of these, which is above all flows that name no stage.
_TAGGED, _NEAR, _BY_NETWORK, _FAR, _FOUND, _LAST_RESORT, _OTHERWISE = range(1006, 999, -1)
_ENTRY, _ALIASES = "priority=10", "priority=200"
_MACS_TABLE, _MAC_IDLE_SECONDS = 2, 65535


def stage_flows(gateway: int) -> tuple[Flow, ...]:
    """Return the flows that all ports share."""
    flows = [
        *(Flow(0, f"{_ENTRY},{match}", _enter(_SENDER)) for match in TO_METADATA),
        Flow(0, _at(_SENDER, _OTHERWISE), _enter(_ADDRESS)),
        _drop(f"{_at(_ADDRESS, _TAGGED)},vlan_tci=0x1000/0x1000", Drop.VLAN_TAG),
        _drop(f"{_at(_ADDRESS, _LAST_RESORT)},{PORT_REGISTER}=0", Drop.UNKNOWN_PORT),
        _drop(_at(_ADDRESS, _OTHERWISE), Drop.FOREIGN_ADDRESS),
        # A datagram has no handshake that would show who sent it.
        _drop(_at(_PROTOCOL, _OTHERWISE), Drop.FOREIGN_MAC),
        Flow(0, _at(_REPLY, _OTHERWISE), "drop"),
    ]
    onward = to_gateway(gateway)
    for tcp, ping in (("tcp", "icmp,icmp_type=8"), ("tcp6", "icmp6,icmp_type=128")):
        flows += [
            Flow(0, f"{_at(_PROTOCOL, _FOUND)},{tcp},tcp_flags=+syn", f"{note(Handshake.BEGUN)},{onward}"),
            Flow(0, f"{_at(_PROTOCOL, _FOUND)},{tcp},tcp_flags=-syn", f"{note(Handshake.COMPLETED)},{onward}"),
            Flow(0, f"{_at(_PROTOCOL, _FOUND)},{ping}", onward),
        ]
    return tuple(flows)


def indirect_flows(port: Port, slots: Sequence[Slot], nic: Nic, link: Link) -> tuple[Flow, ...]:
    first, is_ovn = slots[0], isinstance(port.ingress, MetadataPort)
    blame = _set(PORT_REGISTER, first.number)
    naming = f"{_set(_VM, nic.vm)},{_set(_NIC, nic.number)}," if nic.number else ""
    flows = [Flow(first.cookie, f"{_at(_SENDER, _FOUND)},{link.sender}", f"{blame},{naming}{_enter(_ADDRESS)}")]
    if nic.number:
        learned = "" if is_ovn else f"resubmit(,{_MACS_TABLE}),"
        onward = leave_by(link.attachment)
        to_nic = f"set_field:{port.mac}->eth_dst,{learned}set_field:{link.reply_from}->eth_src,{onward}"
        flows.append(Flow(first.cookie, f"{_at(_REPLY, _FOUND)},{_VM}={nic.vm:#x},{_NIC}={nic.number}", to_nic))
    for address, slot in sources_of(port, slots).items():
        if address in nic.contested:
            continue
        if is_ovn:
            ip = _family(address)
            match = f"{_at(_ADDRESS, _BY_NETWORK)},in_port={link.attachment},{ip},{ip}_src={address}"
            translation = rewrite(f"{ip}_src", translated(slot))
            flows.append(Flow(slot.cookie, match, f"{blame},{translation},{_enter(_PROTOCOL)}"))
        if nic.number:
            flows += _alias_flows(slot, address, nic, link, is_ovn)
    return tuple(flows)


def _alias_flows(slot: Slot, address: str, nic: Nic, link: Link, is_ovn: bool) -> Iterator[Flow]:
    ip, alias = _family(address), alias_of(slot.number, address)
    # It outlives the flow that made it, since a restart of the agent replaces that flow under waiting requests.
    remember = (
        f"learn(table={_MACS_TABLE},idle_timeout={_MAC_IDLE_SECONDS},{_SLOT}={slot.number},load:eth_src[]->eth_dst[]),"
    )
    actions = (
        f"{'' if is_ovn else remember}{rewrite(f'{ip}_src', alias)},move:{_NIC}[0..7]->{ip}_src[0..7],"
        f"{_enter(_PROTOCOL)}"
    )
    from_vm = f"{_VM}={nic.vm:#x},{ip},{ip}_src={address}"
    # A VM may have one address on two networks, or forward for a neighbour who has the address of its other NIC.
    near = f"in_port={link.attachment}" if is_ovn else f"{_NIC}={nic.number}"
    yield Flow(slot.cookie, f"{_at(_ADDRESS, _NEAR)},{near},{from_vm}", actions)
    if nic.has_siblings and address not in nic.shadowed:
        yield Flow(slot.cookie, f"{_at(_ADDRESS, _FAR)},{from_vm}", actions)
    yield Flow(
        slot.cookie,
        f"{_ALIASES},in_port={link.gateway},{ip},{ip}_dst={alias_prefix(slot.number, address)}",
        f"move:{ip}_dst[0..7]->{_NIC}[0..7],{_set(_VM, nic.vm)},{_set(_SLOT, slot.number)},"
        f"{rewrite(f'{ip}_dst', address)},{_enter(_REPLY)}",
    )


def _family(address: str) -> str:
    return "ip" if is_ipv4(address) else "ipv6"


def _at(stage: int, priority: int) -> str:
    return f"priority={priority},{STAGE}={stage}"


def _set(field: str, value: int) -> str:
    return f"set_field:{value:#x}->{field}"


def _enter(stage: int) -> str:
    return f"{_set(STAGE, stage)},resubmit(,0)"


def note(fate: Drop | Handshake) -> str:
    """A note holds nothing of the frame's own, so no guest can make more than a few."""
    where = f"table={drops.NOTES_TABLE},hard_timeout={drops.NOTE_SECONDS}"
    return f"learn({where},{PORT_REGISTER}[],{FATE_REGISTER}={fate.value})"


def _drop(match: str, reason: Drop) -> Flow:
    return Flow(drops.DROP_COOKIE + reason, match, note(reason))
