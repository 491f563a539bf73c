"""The audit compares text, so a flow that the switch words differently would be rewritten every time."""

from doorstep.common.contracts.devices import BridgePort
from doorstep.hypervisor.openflow import BridgeFlows
from lab.host import Host
from tests.unit.support import INSTANCES, METADATA_PORT, a_port, planned


def test_the_switch_gives_every_kind_of_flow_back_as_it_was_written(lab):
    host = Host(lab)
    host.add_bridge("br-test", "fail_mode=secure")
    ports = [
        a_port(
            n,
            instance_id=INSTANCES[0],
            ingress=ingress,
            addresses=(f"10.0.0.{n}", f"fd00::{n}"),
            next_hops=("10.0.0.9",),
        )
        for n, ingress in enumerate((METADATA_PORT, BridgePort("br-int", 4)))
    ]
    flows = [str(flow) for group in planned(*ports)[0].flows.values() for flow in group]
    switch = BridgeFlows(host.directory, "br-test")
    switch.bundle([f"add {flow}" for flow in flows])
    assert not switch.differs_from(flows)
    assert switch.differs_from(flows[1:])
