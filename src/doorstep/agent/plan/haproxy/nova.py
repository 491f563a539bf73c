"""Decide which of Nova's addresses a request takes, and what follows when it fails.

HAProxy cannot pause between retries, so that waiting is built from servers. A request that Nova
fails goes to the responder's `hold` socket, which repeats it. One that the responder fails
alternates between it and `pause`, which answers 503 after a quarter of a second.
"""

from doorstep.agent.plan.haproxy import tls
from doorstep.agent.plan.haproxy.syntax import PATIENT, Environment, jail_bind, section
from doorstep.agent.snapshot import Servers, Services
from doorstep.common.config.settings import Nova
from doorstep.common.contracts import paths
from doorstep.common.contracts.proxy import CHECK_SECONDS, HOLD_SECONDS, REFUSED_BOTH, RETRY_HEADER, TURN_HEADER

PAUSE_SERVER = f"server pause unix@/{paths.PAUSE_SOCKET}"
_PAUSE_MS = 250
_RETRIES = 2 * int(HOLD_SECONDS * 1000 + 1000) // _PAUSE_MS + 1
_CONNECT_SECONDS = 2
# An address that is down ranks behind any that is up, however busy.
_DOWN_RANK = 2**32
# Nova may close a kept connection just as a request is sent on it, and only a GET can then be repeated. So other
# requests have a pool of their own, which stays empty.
_ON_A_NEW_CONNECTION = (
    "http-request set-var(txn.pool) str(.once) unless METH_GET",
    "http-request set-header Connection close unless METH_GET",
)


def persistent(*also_retried: str) -> list[str]:
    return [
        "balance first",
        "http-reuse always",
        "option redispatch 1",
        f"retries {_RETRIES}",
        " ".join(["retry-on conn-failure empty-response junk-response 502 503 504", *also_retried]),
        "http-request disable-l7-retry unless METH_GET",
    ]


def pause_section(environment: Environment) -> str:
    lines = [
        jail_bind(paths.PAUSE_SOCKET, environment),
        # After a failure on a reused connection, HAProxy would close on the guest with no answer.
        "option httpclose",
        PATIENT,
        f"timeout tarpit {_PAUSE_MS}ms",
        "http-request tarpit deny_status 503",
    ]
    return section("listen pause", lines)


def nova_sections(services: Services, environment: Environment) -> list[str]:
    again = [
        jail_bind(paths.NOVA_SOCKET, environment),
        f"http-request set-header {RETRY_HEADER} 1",
        "default_backend nova",
    ]
    return [section("frontend nova_again", again), *_relay(services, environment), _nova(services)]


def _relay(services: Services, environment: Environment) -> list[str]:
    """A request that goes through HAProxy twice is not taken for abandoned when its client half-closes."""
    outer = [
        PATIENT,
        "http-reuse always",
        "retries 3",
        "retry-on conn-failure empty-response",
        "http-request disable-l7-retry unless METH_GET",
        # The inner side has the limits: the queue, a first attempt and the retries.
        f"timeout server {3 * services.settings.timeouts.server + 20}s",
        f"server inner unix@/{paths.RELAY_SOCKET}",
    ]
    inner = [jail_bind(paths.RELAY_SOCKET, environment), "default_backend nova"]
    return [section("backend relay", outer), section("frontend relayed", inner)]


def nova_servers(services: Services) -> dict[str, str]:
    """Return each server's address, by its name."""
    return {f"nova{number}": str(address) for number, (_, address) in enumerate(services.nova_servers)}


def _nova(services: Services) -> str:
    nova, timeouts = services.settings.nova, services.settings.timeouts
    # HAProxy cannot repeat a POST, so while there are two secrets the responder sends it.
    is_repeatable = f"METH_GET || {{ req.hdr({RETRY_HEADER}) -m found }}"
    to_hold = [f"use-server hold unless {is_repeatable}"] if nova.second_secret else []
    lines = [
        *(persistent("403") if nova.second_secret else persistent()),
        f"http-response set-status 403 if {{ status {REFUSED_BOTH} }}",
        # The responder counts its own retries, and must see whether Nova got each.
        f"http-request disable-l7-retry if {{ req.hdr({RETRY_HEADER}) -m found }}",
        # A server that is down still gets the requests that are sent to it by name.
        "option persist",
        f"timeout connect {min(timeouts.connect, _CONNECT_SECONDS)}s",
        # A guest that times out in the queue tries again, where a 503 would cost it a file.
        f"timeout queue {timeouts.server}s",
        # A Nova that is slow is not down.
        f"timeout check {timeouts.server}s",
        "option httpchk",
        # Without this rule, HAProxy 3.3 would make up an SNI for the check from its Host header.
        "http-check connect default",
        f"http-check send meth GET uri / ver HTTP/1.1 hdr Host {nova.endpoints[0]} hdr Connection close",
        "http-check expect ! status 502-504",
        # A VM with few places goes ahead of a greedy one in the queue.
        "http-request set-priority-class sc2_conn_cur,sub(1)",
        # HAProxy warns of any rule that comes after a `use-server`.
        *sorted([*to_hold, *_choose_server(services.nova_servers)], key=lambda line: line.startswith("use-server")),
        f"server hold unix@/{paths.RETRY_SOCKET}",
        PAUSE_SERVER,
    ]
    # With no weight, a server is reached only by name, and every retry goes to `hold`.
    options = (
        f"weight 0 maxconn {nova.concurrency} check inter {nova.check_interval or CHECK_SECONDS}s fall 1 rise 1"
        " observe layer4 error-limit 1 on-error fail-check"
    )
    servers = []
    for (name, address), (written, _) in zip(nova_servers(services).items(), services.nova_servers, strict=True):
        security = f" {tls.for_nova(services, written)}" if nova.tls else ""
        servers.append(f"server {name} {address} {options}{security}")
    return section("backend nova", [*_ON_A_NEW_CONNECTION, *lines, *_with_affinity(servers, nova)])


def _with_affinity(servers: list[str], nova: Nova) -> list[str]:
    """Give each instance its own connections, so that it stays with the worker of Nova that has it cached.

    cloud-init reconnects for each request, so the pool is keyed by the instance and not by the guest's connection.
    """
    # Without `pool-low-conn`, HAProxy closes an idle connection whenever it has as many as were ever busy at once.
    keyed = f"req.hdr(x-instance-id),concat(,txn.pool) pool-low-conn {nova.concurrency}"
    return [
        ".if version_atleast(3.0)",
        # Before version 3.4, `default-server` does not pass this option on.
        *(f"{server} pool-conn-name {keyed}" for server in servers),
        ".else",
        # Older versions key a pool by the SNI, which is free for this only where there is no TLS to send it.
        *(server if nova.tls else f"{server} sni {keyed}" for server in servers),
        ".endif",
    ]


def _choose_server(servers: Servers) -> list[str]:
    """Choose the server with the lowest rank, and the Host header that goes with it.

    One that is up comes first, then the least busy, which keeps requests from an address that has just
    begun to hang. A retry names the server whose turn it is, since one that fails quickly is never busy.
    """
    count = len(servers)
    if count == 0:
        return ["http-request set-header Host nova"]
    if count == 1:
        return [f"http-request set-header Host {servers[0][0]}", "use-server nova0 if TRUE"]
    rules = [
        f"set-var(txn.turn) rand({count})",
        f"set-var(txn.turn) req.hdr_val({TURN_HEADER}),mod({count}) if has_turn",
        f"set-var(txn.best) int({2 * _DOWN_RANK})",
    ]
    for number in range(count):
        rules += [
            f"set-var(txn.rank) int({number + count}),sub(txn.turn),mod({count})",
            f"set-var(txn.rank) srv_conn(nova/nova{number}),mul({count}),add(txn.rank) unless has_turn",
            f"set-var(txn.rank) srv_queue(nova/nova{number}),mul({count}),add(txn.rank) unless has_turn",
            f"set-var(txn.rank) var(txn.rank),add({_DOWN_RANK}) unless {{ srv_is_up(nova{number}) }}",
            f"set-var(txn.nova) int({number}) if is_better",
            "set-var(txn.best) var(txn.rank) if is_better",
        ]
    lines = [
        f"acl has_turn req.hdr({TURN_HEADER}) -m found",
        "acl is_better var(txn.rank),sub(txn.best) lt 0",
        *(f"http-request {rule}" for rule in rules),
        f"http-request set-header {TURN_HEADER} %[var(txn.nova)]",
    ]
    chosen = [f"if {{ var(txn.nova) -m int eq {number} }}" for number in range(count)]
    lines += [
        f"http-request set-header Host {written} {test}" for (written, _), test in zip(servers, chosen, strict=True)
    ]
    return lines + [f"use-server nova{number} {test}" for number, test in enumerate(chosen)]
