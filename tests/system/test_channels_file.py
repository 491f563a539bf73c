"""A bad or half-written channels file changes nothing."""

from lab.backends import Echo
from lab.deployment import Deployment, channels_toml
from lab.system import wait_until
from tests.system.support import echoes, reaches, wait_reaches


def test_the_last_good_channels_keep_serving(lab):
    site, echo = Deployment(lab, "ovs"), Echo(lab)
    keys = {"protocol": "tcp", "backends": [echo], "networks": ["*"]}
    site.set_channels(licence={"port": 1688, **keys})
    guest = site.boot().guest
    held = guest.connect(1688)
    for content, words in [
        (channels_toml({"new": {"port": 1, **keys}, "licence": {"prot": 1}}), ["licence", "prot", "'port'"]),
        ("[channels.licence\n", ["line 1"]),
        ("", ["empty"]),
        (None, ["No such file"]),
    ]:
        site.channels_file.unlink()
        if content is not None:
            site.channels_file.write_text(content)
        words.append(str(site.channels_file))
        wait_until(lambda words=words: all(w in site.troubles().get("channels_file_refused", "") for w in words), words)
        assert echoes(held)
        assert not reaches(guest, 1)
    site.doorstep.stop()
    site.doorstep.start()
    assert echoes(held)
    assert reaches(guest, 1688)


def test_a_file_is_not_read_while_its_writer_has_it_open(lab):
    site, echo = Deployment(lab, "ovs"), Echo(lab)
    keys = {"protocol": "tcp", "backends": [echo], "networks": ["*"]}
    site.set_channels(last={"port": 2, **keys})
    guest = site.boot().guest
    held = guest.connect(2)
    first_half, mark, second_half = channels_toml(
        {"first": {"port": 1, **keys}, "last": {"port": 2, **keys}}
    ).partition("[channels.last]")
    with open(site.channels_file, "w") as file:
        file.write(first_half)
        file.flush()
        # Two later changes, each read after its own quiet time, show that the agent has had its chance.
        for rate in (90, 91):
            site.doorstep.configure(requests_per_second=rate)
            wait_until(lambda rate=rate: f"ge {rate}" in site.state.read("haproxy.cfg").decode(), "the option")
        assert echoes(held)
        file.write(mark + second_half)
    wait_reaches(guest, 1)
    assert echoes(held)
