"""The watchdog tells a frozen process from one that is slow, or that its master cannot reach."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from doorstep.agent.host import watchdog
from doorstep.common.errors import HostError
from doorstep.hypervisor.daemons import RESPONDER


@pytest.mark.parametrize(
    ("ticks", "attempts"), [([5] * 20, 3), ([1, 2, *[3] * 18], 5), (range(20), 20), ([None] * 20, 20)]
)
def test_a_process_that_still_runs_gets_longer_to_answer(monkeypatch, ticks, attempts):
    mark, ask = Mock(processes=lambda: {7}), Mock(side_effect=HostError)
    monkeypatch.setattr(watchdog, "Mark", lambda *_: mark)
    monkeypatch.setattr(watchdog, "_ticks", Mock(side_effect=ticks))
    monkeypatch.setattr(watchdog, "time", Mock(monotonic=lambda: 0))
    watchdog._check(Mock(), RESPONDER, None, ask)
    assert ask.call_count == attempts
    mark.end_processes.assert_called_once_with({7})


def test_a_worker_is_blamed_only_while_its_master_answers_and_does_not_reload():
    master = Mock(ask=Mock(side_effect=HostError))
    master.processes.side_effect = [HostError, SimpleNamespace(reloads=2), SimpleNamespace(reloads=1)]
    for _ in range(2):
        watchdog._ask_worker(master, 7, reloads=1)
    with pytest.raises(HostError):
        watchdog._ask_worker(master, 7, reloads=1)
