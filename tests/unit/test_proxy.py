"""How HAProxy's files and workers follow the maps, with a mock for its master."""

from unittest import mock

import pytest

from doorstep.agent.host.proxy import Proxy
from doorstep.agent.plan.haproxy.config import ProxyConfig
from doorstep.common.contracts import paths
from doorstep.common.errors import HostError
from doorstep.hypervisor.haproxy_master import Master, Processes


@pytest.fixture
def proxy(directory):
    proxy = Proxy(directory, manage=False)
    proxy.master, proxy.daemon = mock.create_autospec(Master, instance=True), mock.Mock()
    proxy.master.processes.return_value = Processes(1, 0, 10, ())
    set_guests(proxy, a="1")
    return proxy


def set_guests(proxy, **entries):
    proxy.master.reset_mock()
    proxy.set_maps({paths.SLOTS_MAP: entries, paths.GRANTS_MAP: {}})


def test_a_known_worker_gets_the_edit_and_an_unknown_one_the_whole_map(proxy, directory):
    proxy.master.processes.return_value = Processes(1, 1, 11, (10,))
    set_guests(proxy, a="1", b="2")
    proxy.master.edit_map.assert_any_call(10, paths.SLOTS_MAP, {}, {"b": "2"})
    proxy.master.replace_map.assert_any_call(11, paths.SLOTS_MAP, {"a": "1", "b": "2"})
    assert proxy.has_maps and directory.read(paths.SLOTS_MAP) == b"a 1\nb 2\n"
    set_guests(proxy, a="1", b="2")
    assert proxy.master.mock_calls == []


def test_after_a_failed_edit_nothing_is_confirmed_until_the_worker_has_whole_maps(proxy, directory):
    proxy.master.edit_map.side_effect = HostError("refused")
    with pytest.raises(HostError):
        set_guests(proxy, b="2")
    assert not proxy.has_maps and directory.read(paths.SLOTS_MAP) == b"b 2\n"
    set_guests(proxy, b="2")
    proxy.master.replace_map.assert_any_call(10, paths.SLOTS_MAP, {"b": "2"})
    assert proxy.has_maps


def test_an_old_worker_that_leaves_in_the_middle_of_an_edit_is_no_fault(proxy):
    proxy.master.processes.side_effect = [Processes(1, 1, 11, (10,)), Processes(1, 1, 11, ())]
    proxy.master.edit_map.side_effect = HostError("no such worker")
    set_guests(proxy, b="2")
    assert proxy.has_maps


def test_a_configuration_that_haproxy_refuses_is_not_loaded_and_not_quoted(proxy, directory):
    directory.write(paths.HAPROXY_CONFIG, b"good")
    with pytest.raises(HostError, match="HAProxy refuses") as refusal:
        proxy.set_config(ProxyConfig("global\n    a-secret\n", {}, "0"))
    assert "a-secret" not in str(refusal.value)
    assert directory.read(paths.HAPROXY_CONFIG) == b"good" and not proxy.master.ask.called
