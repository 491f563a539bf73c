"""Which of HAProxy's old workers to end when there are too many."""

from collections import Counter
from collections.abc import Mapping, Set

MOST_OLD_WORKERS = 16


def workers_to_end(shares: Mapping[int, Set[str]]) -> list[int]:
    """Choose among the old workers, given oldest first with the VMs that have connections in each.

    The loss falls on the VMs that keep the most workers alive. A worker is as safe as its most modest VM,
    so a VM that holds on to every worker cannot cost a neighbour its one connection.
    """
    left, ended = dict(shares), []
    while len(left) > MOST_OLD_WORKERS:
        kept_by = Counter(share for each in left.values() for share in each)
        # The newest may still be answering ordinary requests.
        blame = {worker: min(map(kept_by.__getitem__, left[worker]), default=len(left)) for worker in list(left)[:-1]}
        ended.append(max(blame, key=blame.__getitem__))
        del left[ended[-1]]
    return ended
