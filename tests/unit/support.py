"""Small values for the planner and the sources."""

import uuid
from dataclasses import replace
from pathlib import Path

from doorstep.agent.plan.haproxy.syntax import Environment
from doorstep.agent.plan.host import plan_host
from doorstep.agent.plan.slots import SlotPool
from doorstep.agent.snapshot import Listener, Port, Services, Snapshot, VmNic
from doorstep.common.config.loader import ConfigSource
from doorstep.common.contracts.devices import MetadataPort
from doorstep.common.model.cache import PortCache
from doorstep.common.model.channel_parser import parse_channel
from doorstep.common.model.channels import Credentials, Endpoint
from doorstep.common.model.switch import Interface, Switch
from doorstep.common.model.vm_policy import Layers

ENVIRONMENT = Environment("namespace", True, 1, 1, 1024)
SETTINGS = ConfigSource([Path("/dev/null")]).load()
INSTANCES = [str(uuid.UUID(int=number)) for number in range(4)]
METADATA_PORT = MetadataPort("meta0", "fa:16:3e:00:01:00")
NOVA = Endpoint("192.0.2.9", 8775)
TAPS = {f"tap{n}": Interface(f"tap{n}", "br-int", n + 1, n, n, iface_id=f"port{n}") for n in range(5)}


def a_port(number=0, **changes):
    fields = {"port_id": f"port{number}", "instance_id": INSTANCES[number % 4], "project_id": "p", "network_id": "net0"}
    fields |= {"mac": f"fa:16:3e:00:00:{number:02x}", "addresses": (f"10.0.0.{5 + number}",), "ingress": METADATA_PORT}
    keys = (changes.pop(name, ()) for name in ("network_policy", "policy", "network_is_foreign"))
    fields |= {"vouched": True, "interface": f"tap{number}", "layers": Layers(f"port{number}", *keys)} | changes
    if fields["instance_id"] and not fields.get("parent_port_id"):
        arriving = fields.pop("arriving", False)
        fields["nic"] = VmNic(
            fields["project_id"], fields["instance_id"], fields["layers"], fields["interface"], arriving
        )
    return Port(**fields)


def a_listener(name="one", from_api=False, secrets=None, **keys):
    channel = parse_channel(name, {"protocol": "tcp", "port": 7, "backends": ["192.0.2.1:1"], **keys})
    return Listener(channel, from_api, Credentials(secrets or {}), tuple((each, each) for each in channel.backends))


def services(*listeners, secret="secret", **options):
    settings = replace(SETTINGS, nova=replace(SETTINGS.nova, secret=secret), **options)
    return Services(settings, ((NOVA, NOVA),), Credentials(), listeners)


def switch_with(own_names, interfaces=TAPS):
    """Number Doorstep's ports as Open vSwitch would, the same way each time."""
    numbers = {name: sum(name.encode()) for name in own_names}
    return Switch({}, {}, interfaces, {name: Interface(name, "", n, n, n) for name, n in numbers.items()})


def planned(*ports, offered=None, interfaces=TAPS):
    """Return the plan as it is once the switch has numbered its ports, and that switch."""
    snapshot, switch = Snapshot({port.port_id: port for port in ports}), switch_with([], interfaces)
    for _ in range(2):
        plan = plan_host(snapshot, switch, offered or services(), ENVIRONMENT, SlotPool({}), PortCache())
        switch = switch_with(plan.switch_ports, interfaces)
    return plan, switch
