"""Whatever records Neutron accepts, the real parsers of Open vSwitch and HAProxy take the plan for them."""

import subprocess
import tempfile
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from doorstep.agent.plan.haproxy.config import proxy_config
from doorstep.agent.plan.haproxy.syntax import Environment
from doorstep.agent.snapshot import Port
from doorstep.agent.sources.ovn.ports import Knowledge, join
from doorstep.agent.sources.ovs import read_snapshot
from doorstep.common.contracts import paths, records
from doorstep.common.contracts.identity import MapEntry
from doorstep.common.errors import InputError
from doorstep.common.model.cache import PortCache
from doorstep.common.model.switch import Switch
from doorstep.hypervisor import netns
from doorstep.hypervisor.haproxy_master import map_lines
from tests.unit.strategies import mutations_of
from tests.unit.support import INSTANCES, TAPS, a_listener, planned, services
from tests.unit.test_sources import LOCALPORT, row

ODD = (
    "::ffff:10.0.0.5",
    "::ffff:a00:5",
    "::10.0.0.5",
    "64:ff9b::10.0.0.5",
    "fe80::5",
    "FD00::A",
    "::",
    "::1",
    "ff02::1",
)
ODD += ("0.0.0.0", "169.254.169.254", "fe80::a9fe:a9fe", "240.0.0.1", "fe80:1:1:1::1", "255.255.255.255")
addresses = st.lists(st.sampled_from(ODD) | st.ip_addresses().map(str), min_size=1, max_size=5)
macs = st.binary(min_size=6, max_size=6).map(lambda octets: (bytes([octets[0] & 0xFE]) + octets[1:]).hex(":"))
projects = st.from_regex(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", fullmatch=True)


def ports_of(driver, mac, written, project):
    if driver == "ovn":
        binding = row("port0", mac, " ".join(written))
        rows = [replace(binding, project_id=project)]
        return join(Knowledge(1, {"port0": TAPS["tap0"]}, rows, [LOCALPORT]), PortCache()).ports.values()
    facts = records.PortFacts("port0", project, "n", mac, tuple(written), INSTANCES[0])
    interface = replace(TAPS["tap0"], facts=records.encode_facts(facts))
    return read_snapshot(Switch({}, {}, {"tap0": interface}, {}), PortCache()).ports.values()


def check_with_ovs_ofctl(plan):
    groups = [*plan.flows.values(), *(flows for bridge in plan.steering.values() for flows in bridge.values())]
    lines = [f"{flow}\n" for flows in groups for flow in flows]
    command = ["ovs-ofctl", "-O", "OpenFlow13", "parse-flows", "/dev/stdin"]
    done = subprocess.run(command, input="".join(lines), capture_output=True, text=True)
    # It only warns of a field that it drops from a match, which would widen the flow.
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("OFPT_FLOW_MOD") == len(lines)


def check_with_haproxy(plan):
    netns.DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile(dir=netns.DIRECTORY) as namespace:
        config = proxy_config(plan.services, Environment(Path(namespace.name).name, True, 1, 1, 1024))
        maps = {paths.SLOTS_MAP: plan.slots_map, paths.GRANTS_MAP: plan.table.grants}
        files = {name: "".join(map_lines(entries)).encode() for name, entries in maps.items()}
        for name, content in {**files, **config.files, paths.HAPROXY_CONFIG: config.text.encode()}.items():
            Path(folder, name).write_bytes(content)
        done = subprocess.run(["haproxy", "-c", "-f", paths.HAPROXY_CONFIG], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "[WARNING]" not in done.stderr, done.stderr


@settings(max_examples=40)
@given(st.sampled_from(["ovn", "ovs"]), macs, addresses, projects)
@example("ovn", "fa:16:3e:00:00:01", list(ODD), "p")
@example("ovs", "fa:16:3e:00:00:01", list(ODD), "p")
def test_every_port_that_neutron_accepts_is_served_and_its_plan_is_taken(driver, mac, written, project):
    [port] = ports_of(driver, mac, written, project)
    assert isinstance(port, Port), port.reason
    plan, _ = planned(port, offered=services(a_listener(projects=[project])))
    assert plan.ports["port0"].flows
    assert {MapEntry.decode(each).address for each in plan.slots_map.values()} > set(port.addresses)
    check_with_ovs_ofctl(plan)
    check_with_haproxy(plan)


def test_what_is_left_of_mangled_records_is_taken_too():
    served = []

    @settings(max_examples=500)
    @given(st.sampled_from(["ovn", "ovs"]), st.one_of(*map(mutations_of, ODD)))
    def mangle(driver, written):
        served.extend(
            each for each in ports_of(driver, "fa:16:3e:00:00:01", written.split(), "p") if isinstance(each, Port)
        )

    mangle()
    assert len(served) > 5
    ports = [replace(each, port_id=f"port{number}") for number, each in enumerate(served)]
    plan, _ = planned(*ports)
    check_with_ovs_ofctl(plan)
    check_with_haproxy(plan)


def test_every_channel_that_passes_validation_is_taken():
    listeners = []
    printable = st.text(st.characters(min_codepoint=32, max_codepoint=126), min_size=1)

    @settings(max_examples=150)
    @given(
        printable | mutations_of("Bearer {secret:key} {port_id}"), printable, mutations_of("/health?a=b"), st.booleans()
    )
    def generate(template, secret, path, is_checked):
        keys = {"protocol": "http", "port": 100 + len(listeners), "headers": {"X-A": template}, "signing_key": "key"}
        try:
            listener = a_listener(**keys, health_check_path=path if is_checked else None)
        except InputError:
            return
        secrets = dict.fromkeys(listener.channel.secret_names, secret.encode())
        listeners.append(a_listener(**keys, health_check_path=listener.channel.health_check_path, secrets=secrets))

    generate()
    assert len(listeners) > 5
    check_with_haproxy(planned(offered=services(*listeners))[0])
