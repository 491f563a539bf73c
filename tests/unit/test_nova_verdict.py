"""What is concluded from Nova's answers, and how often the agent asks for them."""

from types import SimpleNamespace

import pytest

from doorstep.agent.health import nova_watch
from doorstep.common.contracts.troubles import Code, Trouble
from doorstep.common.health import nova
from doorstep.common.health.nova import Instance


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


def test_nova_is_asked_rarely_unless_guests_get_errors(monkeypatch):
    host = SimpleNamespace(now=0, errors=0, trouble=None, asked=0)

    def statistics():
        return [{"pxname": "nova", "svname": "nova0", "hrsp_4xx": str(host.errors)}]

    def check_nova(*_):
        # With no instance to ask for, the question itself draws an error.
        host.asked, host.errors = host.asked + 1, host.errors + 1
        return host.trouble

    def wait(seconds):
        before = host.asked
        for _ in range(seconds):
            host.now += 1
            found = watch.check(None, "settings", [], statistics())
        return host.asked - before, found

    monkeypatch.setattr(nova_watch, "time", SimpleNamespace(monotonic=lambda: host.now))
    monkeypatch.setattr(nova_watch, "Master", lambda _: SimpleNamespace(statistics=statistics))
    monkeypatch.setattr(nova_watch.probe, "check_nova", check_nova)
    watch = nova_watch.NovaWatch()
    assert 5 <= wait(3600)[0] <= 8
    host.errors, host.trouble = host.errors + 1, Trouble(Code.WRONG_SECRET, "")
    assert wait(10)[1] == host.trouble
    host.trouble = None
    assert wait(10)[1] is None
    assert wait(400) == (0, None)
