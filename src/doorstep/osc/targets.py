"""Define `openstack network channel targets`. The class's docstring is its help text."""

import argparse
import json
from typing import Any

from osc_lib.command import command
from osc_lib.exceptions import CommandError

from doorstep.common.contracts import inbound
from doorstep.common.contracts.identity import Identity


class Targets(command.Command):
    """Print the VMs that an inbound channel is open to, as a file for Prometheus's service discovery"""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("channel", metavar="<channel>", help="Inbound channel (name or ID)")
        text = "Where each host listens. {host} stands for its name in Neutron (default: {host}:9471)"
        parser.add_argument("--listener", metavar="<address>", default="{host}:9471", help=text)
        return parser

    def take_action(self, arguments: argparse.Namespace) -> None:
        client = self.app.client_manager.doorstep
        channel, targets = client.find(arguments.channel), []
        if channel.get("direction") != "in":
            raise CommandError(f"Channel {channel['name']} is not inbound")
        for port in client.owners_vms_with(channel["id"]):
            if "binding:host_id" not in port:
                raise CommandError("Only an admin can see which host a port is on")
            if host := port["binding:host_id"]:
                guest = Identity(
                    port_id=port["id"],
                    instance_id=port["device_id"],
                    project_id=port["project_id"],
                    network_id=port["network_id"],
                )
                targets.append(inbound.target(arguments.listener.replace("{host}", host), channel["name"], guest))
        print(json.dumps(targets, indent=2), file=self.app.stdout)
