"""The flows for a request that does not come with its port's own MAC and address together.

It may have come through a router, from a bridge or a bond, or by another NIC of the same VM. The
sender and the address are looked up in turn, so the flows grow with the sum of a VM's NICs and
addresses, and not with their product.

| The sender is                        | The gateway sees | The reply goes                              |
|--------------------------------------|------------------|---------------------------------------------|
| A NIC of the VM that has the address | The slot's alias | To that NIC, whose number is in the alias   |
| Anyone else on the address's network | The slot         | To the MAC of the port that has the address |

The second is for OVN alone. On the ovs driver the switch port names the NIC whatever the MAC, so a
reply may safely go to the MAC that last used the address there.
"""

from collections.abc import Iterator, Sequence

from doorstep.agent.plan.flows.direct import Link, translated
from doorstep.agent.plan.flows.syntax import AS_POOL, TO_METADATA, Flow, at, enter, leave_by, note, put, rewrite
from doorstep.agent.plan.nics import Nic
from doorstep.agent.plan.slots import Slot, sources_of
from doorstep.agent.snapshot import Port
from doorstep.common.contracts.devices import MetadataPort
from doorstep.common.contracts.pipeline import DROP_COOKIE, Drop, Handshake, Priority, Rank, Register, Stage, Table
from doorstep.common.model.addresses import alias_of, alias_prefix, is_ipv4
from doorstep.common.model.policy import USUAL_HOP_LIMIT

_MAC_IDLE_SECONDS = 65535
_NOTE_SENDER = f"move:{Register.PORT}[]->{Register.IMPOSTOR}[]"
# A ping passes, and so does an error about something that the gateway sent.
_ICMP = (*(f"icmp,icmp_type={each}" for each in (3, 8, 11)), *(f"icmp6,icmp_type={each}" for each in (1, 2, 3, 128)))


def stage_flows(gateway: int) -> tuple[Flow, ...]:
    """Return the flows that all ports share."""
    flows = [
        *(Flow(0, f"priority={Priority.FIRST_STAGE},{match}", enter(Stage.SENDER)) for match in TO_METADATA),
        Flow(0, at(Stage.SENDER, Rank.OTHERWISE), enter(Stage.ADDRESS)),
        _drop(f"{at(Stage.ADDRESS, Rank.TAGGED)},vlan_tci=0x1000/0x1000", Drop.VLAN_TAG),
        _drop(f"{at(Stage.ADDRESS, Rank.LAST_RESORT)},{Register.PORT}=0", Drop.UNKNOWN_PORT),
        _drop(at(Stage.ADDRESS, Rank.OTHERWISE), Drop.FOREIGN_ADDRESS),
        _drop(at(Stage.PROTOCOL, Rank.OTHERWISE), Drop.FOREIGN_MAC),
        Flow(0, at(Stage.REPLY, Rank.OTHERWISE), "drop"),
    ]
    onward = f"{AS_POOL},{leave_by(gateway)}"
    flows += [Flow(0, f"{at(Stage.PROTOCOL, Rank.FOUND)},{each}", onward) for each in _ICMP]
    # A datagram has no handshake, so only port security shows who sent it. Another local VM plainly did not.
    flows += [
        Flow(0, f"{at(Stage.PROTOCOL, Rank.FOUND)},{udp},{Register.IMPOSTOR}=0", onward) for udp in ("udp", "udp6")
    ]
    for tcp in ("tcp", "tcp6"):
        flows += [
            Flow(0, f"{at(Stage.PROTOCOL, Rank.FOUND)},{tcp},tcp_flags=+syn", f"{note(Handshake.BEGUN)},{onward}"),
            Flow(0, f"{at(Stage.PROTOCOL, Rank.FOUND)},{tcp},tcp_flags=-syn", f"{note(Handshake.COMPLETED)},{onward}"),
        ]
    return tuple(flows)


def indirect_flows(port: Port, slots: Sequence[Slot], nic: Nic, link: Link) -> tuple[Flow, ...]:
    first, is_ovn = slots[0], isinstance(port.ingress, MetadataPort)
    blame = put(Register.PORT, first.number)
    naming = f"{put(Register.VM, nic.vm)},{put(Register.NIC, nic.number)}," if nic.number else ""
    flows = [
        Flow(first.cookie, f"{at(Stage.SENDER, Rank.FOUND)},{link.sender}", f"{blame},{naming}{enter(Stage.ADDRESS)}")
    ]
    if nic.number:
        learned = "" if is_ovn else f"resubmit(,{Table.MACS}),"
        onward = leave_by(link.attachment)
        to_nic = f"set_field:{port.mac}->eth_dst,{learned}set_field:{link.reply_from}->eth_src,{onward}"
        flows.append(
            Flow(
                first.cookie,
                f"{at(Stage.REPLY, Rank.FOUND)},{Register.VM}={nic.vm:#x},{Register.NIC}={nic.number}",
                to_nic,
            )
        )
    for address, slot in sources_of(port, slots).items():
        if address in nic.contested:
            continue
        if is_ovn:
            ip = _family(address)
            match = f"{at(Stage.ADDRESS, Rank.BY_NETWORK)},in_port={link.attachment},{ip},{ip}_src={address}"
            # A router of the network may have counted a hop, which the reply does not take.
            translation = f"{rewrite(f'{ip}_src', translated(slot))},set_field:{USUAL_HOP_LIMIT}->nw_ttl"
            flows.append(Flow(slot.cookie, match, f"{_NOTE_SENDER},{blame},{translation},{enter(Stage.PROTOCOL)}"))
        if nic.number:
            flows += _alias_flows(slot, address, nic, link, is_ovn)
    return tuple(flows)


def _alias_flows(slot: Slot, address: str, nic: Nic, link: Link, is_ovn: bool) -> Iterator[Flow]:
    ip, alias = _family(address), alias_of(slot.number, address)
    # It outlives the flow that made it, since a restart of the agent replaces that flow under waiting requests.
    note_mac = f"{Register.SLOT}={slot.number},load:eth_src[]->eth_dst[]"
    remember = f"learn(table={Table.MACS},idle_timeout={_MAC_IDLE_SECONDS},{note_mac}),"
    actions = (
        f"{'' if is_ovn else remember}{rewrite(f'{ip}_src', alias)},move:{Register.NIC}[0..7]->{ip}_src[0..7],"
        f"{enter(Stage.PROTOCOL)}"
    )
    from_vm = f"{Register.VM}={nic.vm:#x},{ip},{ip}_src={address}"
    # A VM may have one address on two networks, or forward for a neighbour who has the address of its other NIC.
    near = f"in_port={link.attachment}" if is_ovn else f"{Register.NIC}={nic.number}"
    yield Flow(slot.cookie, f"{at(Stage.ADDRESS, Rank.NEAR)},{near},{from_vm}", actions)
    if nic.has_siblings and address not in nic.shadowed:
        yield Flow(slot.cookie, f"{at(Stage.ADDRESS, Rank.FAR)},{from_vm}", actions)
    yield Flow(
        slot.cookie,
        f"priority={Priority.FIXED_ADDRESS},in_port={link.gateway},{ip},{ip}_dst={alias_prefix(slot.number, address)}",
        f"move:{ip}_dst[0..7]->{Register.NIC}[0..7],{put(Register.VM, nic.vm)},{put(Register.SLOT, slot.number)},"
        f"{rewrite(f'{ip}_dst', address)},{enter(Stage.REPLY)}",
    )


def _family(address: str) -> str:
    return "ip" if is_ipv4(address) else "ipv6"


def _drop(match: str, reason: Drop) -> Flow:
    return Flow(DROP_COOKIE + reason, match, note(reason))
