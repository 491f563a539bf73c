"""What a port's flows must know of the host's other ports: those of its VM, and any that has its address."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from doorstep.agent.plan import entries
from doorstep.agent.snapshot import Port
from doorstep.common.contracts.devices import MetadataPort
from doorstep.common.model.addresses import MOST_NICS, link_local_of


class Nic(Struct, frozen=True):
    # The NICs of one VM share this hash, and may send from each other's addresses.
    vm: int
    # A slot's alias names the NIC by this. It is 0 where the port needs no alias.
    number: int
    has_siblings: bool = False
    # Another local port of the same OVN network has these addresses too, so alone they name neither.
    contested: frozenset[str] = frozenset()
    # A sibling has these addresses too, and answers for them on the VM's other NICs.
    shadowed: frozenset[str] = frozenset()


class Claim(Struct, frozen=True):
    """This is what one port alone says. It stands unless another port has the same VM or address."""

    port_id: str
    alone: Nic
    wanted_number: int
    addresses: tuple[str, ...]
    # On OVN, each address again with the name of its network's metadata port.
    places: tuple[str, ...]


def claim_of(port: Port) -> Claim:
    # A VM may hand a subport to a container, which is then no NIC of the VM's.
    vm = f"subport {port.port_id}" if port.parent_port_id else f"{entries.vm_of(port)} {port.project_id}"
    # The number follows from the port alone, so that another NIC's coming or going moves no connection.
    number = _hash(port.port_id) % MOST_NICS + 1
    addresses = tuple(dict.fromkeys((link_local_of(port.mac), *port.addresses)))
    if isinstance(port.ingress, MetadataPort):
        places = tuple(f"{port.ingress.name} {address}" for address in addresses)
        return Claim(port.port_id, Nic(_hash(vm), 0), number, addresses, places)
    return Claim(port.port_id, Nic(_hash(vm), number), number, addresses, ())


def plan_nics(claims: Sequence[Claim]) -> Mapping[str, Nic]:
    nics = {claim.port_id: claim.alone for claim in claims}
    vms = Counter([claim.alone.vm for claim in claims])
    siblings = defaultdict(list)
    for claim in claims if len(vms) < len(claims) else ():
        if vms[claim.alone.vm] > 1:
            siblings[claim.alone.vm].append(claim)
    for each in siblings.values():
        nics |= _number(sorted(each, key=lambda claim: claim.port_id))

    places = Counter(chain.from_iterable([claim.places for claim in claims]))
    for claim in claims if len(places) < places.total() else ():
        if contested := frozenset(place.partition(" ")[2] for place in claim.places if places[place] > 1):
            nics[claim.port_id] = replace(nics[claim.port_id], contested=contested)
    return nics


def _number(siblings: Sequence[Claim]) -> dict[str, Nic]:
    nics = {claim.port_id: Nic(claim.alone.vm, 0) for claim in siblings[MOST_NICS:]}
    numbers: set[int] = set()
    addresses: set[str] = set()
    for claim in siblings[:MOST_NICS]:
        number = claim.wanted_number
        while number in numbers:
            number = number % MOST_NICS + 1
        shadowed = frozenset(addresses.intersection(claim.addresses))
        nics[claim.port_id] = Nic(claim.alone.vm, number, has_siblings=True, shadowed=shadowed)
        numbers.add(number)
        addresses.update(claim.addresses)
    return nics


def _hash(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])
