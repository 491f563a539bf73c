"""What is concluded from Nova's answers, and how often the agent asks for them."""

from types import SimpleNamespace

import pytest

from doorstep.agent.health import nova_watch
from doorstep.common.contracts.troubles import Code, Trouble
from doorstep.health import nova
from doorstep.health.nova import Instance


@pytest.mark.parametrize(
    ("statuses", "unsigned", "code", "questions"),
    [
        ([200, 200], 400, None, 1),
        ([404, 500, 200], 400, None, 3),
        ([404], 400, None, 2),
        ([], 400, None, 2),
        ([], 404, "nova_refusing", 2),
        ([404], 404, "nova_refusing", 2),
        ([404, 404], 400, "nova_refusing", 3),
        ([404, 500], 400, "nova_failing", 2),
        ([403, 200], 400, "wrong_secret", 1),
        ([None, 200], 400, "nova_down", 1),
    ],
)
def test_one_instances_fault_is_not_novas(statuses, unsigned, code, questions):
    answers, asked = {str(n): status for n, status in enumerate(statuses)}, []

    def ask(instance_id, project_id, signed):
        asked.append(instance_id)
        return answers.get(instance_id, 404) if signed else unsigned

    trouble = nova.judge(ask, ["secret"], [Instance(each, "p", vouched=True) for each in answers])
    assert (trouble and trouble.code, len(asked)) == (code, questions)


def test_instances_that_only_a_tenant_names_cannot_make_a_host_unhealthy():
    assert nova.judge(lambda i, p, signed: 404 if signed else 400, ["s"], [Instance(n, "p") for n in "abc"]) is None


@pytest.fixture
def host(monkeypatch):
    """A host with five instances, whose clock the test moves. Each question draws an error while there is trouble."""
    host = SimpleNamespace(now=0.0, errors=0, trouble=None, asked=0, guests_requests=0, interval=None)

    def statistics():
        return [
            {"pxname": "nova", "svname": "nova0", "hrsp_4xx": str(host.errors)},
            {"pxname": "nova", "svname": "BACKEND", "stot": str(host.asked + host.guests_requests)},
            {"pxname": "from_probes", "svname": "FRONTEND", "req_tot": str(host.asked)},
        ]

    def check_nova(_directory, _nova, ports, _statistics):
        count = len(ports) if host.trouble else 1
        host.asked += count
        host.errors += count * bool(host.trouble)
        return host.trouble

    def wait(seconds, guests_ask=False):
        before, ports = host.asked, [SimpleNamespace(instance_id="i")] * 5
        for _ in range(seconds):
            host.now += 1
            host.guests_requests += guests_ask
            found = watch.check(None, SimpleNamespace(check_interval=host.interval), ports, statistics())
        return host.asked - before, found

    monkeypatch.setattr(nova_watch, "time", SimpleNamespace(monotonic=lambda: host.now))
    monkeypatch.setattr(nova_watch, "Master", lambda _: SimpleNamespace(statistics=statistics))
    monkeypatch.setattr(nova_watch.probe, "check_nova", check_nova)
    watch, host.wait = nova_watch.NovaWatch(), wait
    return host


@pytest.mark.parametrize("reason", ["guests ask", "an interval is set"])
def test_a_healthy_nova_is_rarely_asked_and_a_fault_is_followed_closely_for_a_reason(host, reason):
    guests_ask, host.interval = (True, None) if reason == "guests ask" else (False, 5)
    assert 5 <= host.wait(3600, guests_ask)[0] <= 8
    host.errors, host.trouble = host.errors + 1, Trouble(Code.WRONG_SECRET, "")
    assert host.wait(10, guests_ask)[1] == host.trouble
    host.trouble = None
    assert host.wait(10, guests_ask)[1] is None
    assert host.wait(400, guests_ask) == (0, None)


def test_an_idle_host_asks_a_failing_nova_less_than_once_a_minute_and_sees_it_recover(host):
    host.trouble = Trouble(Code.NOVA_FAILING, "")
    assert host.wait(10)[1] == host.trouble
    assert 30 <= host.wait(3600)[0] < 60
    host.trouble = None
    assert host.wait(5 * 75)[1] is None
