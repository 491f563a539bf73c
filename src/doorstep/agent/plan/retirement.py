"""Choose which of HAProxy's old workers to end when there are too many."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Set

MOST_OLD_WORKERS = 16
# One VM may keep this many alive by itself. Those that it has in common with another VM do not count.
OLD_WORKERS_PER_VM = 4


def workers_to_end(shares: Mapping[int, Set[str]]) -> list[int]:
    """Choose among the old workers, given oldest first with the VMs that have connections in each.

    The loss falls on the VMs that keep the most workers alive. A worker is as safe as its most modest VM,
    so a VM that holds on to every worker cannot cost a neighbour its one connection.
    """
    kept_alone = defaultdict(list)
    for worker, each in shares.items():
        if len(each) == 1:
            kept_alone[min(each)].append(worker)
    ended = [worker for workers in kept_alone.values() for worker in workers[:-OLD_WORKERS_PER_VM]]
    left = {worker: each for worker, each in shares.items() if worker not in ended}
    while len(left) > MOST_OLD_WORKERS:
        kept_by = Counter(share for each in left.values() for share in each)
        # The newest may still be answering ordinary requests.
        blame = {worker: min(map(kept_by.__getitem__, left[worker]), default=len(left)) for worker in list(left)[:-1]}
        ended.append(max(blame, key=blame.__getitem__))
        del left[ended[-1]]
    return ended
