"""Records jobs/links.py on four hosts, and writes the counters of NCCL's connections into traces."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from hosts import hosts, rank_variables
from programs import Program
from slow_hosts import Allocation
from support import JOBS, Argument, Running, fork_server, started, warm

MIB = 1 << 20
STORED = Path(__file__).parent / "corpus" / "links"
"""What the tests that need a GPU have recorded there, with NCCL on four hosts."""


@contextlib.contextmanager
def linked_job(
    shards: Path, *args: Argument, mbits: Sequence[int] = (400,) * 4
) -> Iterator[tuple[Allocation, list[Running]]]:
    """Gives the hosts and the ranks, once those have run some steps."""
    with hosts(len(mbits)) as made, contextlib.ExitStack() as stack:
        allocation, ranks = Allocation(made, [], []), []
        allocation.limit(mbits)
        for rank, host in enumerate(made):
            env = rank_variables(made, rank) | {"NCCL_SOCKET_IFNAME": "eth0", "NCCL_HOSTID": host.name}
            env |= stack.enter_context(fork_server(None, host.runs()))
            env |= {"COMMTRACE_DIR": shards, "COMMTRACE_NCCL_DIRECT": 1, "NCCL_IB_DISABLE": 1}
            command = host.runs(*warm(JOBS / "links.py", *args))
            ranks.append(stack.enter_context(started(command, env)))
        for rank in ranks:
            rank.until(lambda rank=rank: "under way" in rank.result().stdout)
        yield allocation, ranks


def place(program: Program, ranks_a_host: int = 1) -> None:
    """Puts the ranks on host0, host1 and so on."""
    program.lines = [line for line in program.lines if line["event"] != "process"]
    for rank in program.ranks:
        program.add("process", rank=rank, host=f"host{rank // ranks_a_host}", pid=rank + 1)


def add_links(program: Program, t_ns: int, links: dict[tuple[int, int], tuple[dict, dict]], **fields: object) -> None:
    """`links` has the sender's and the receiver's counts, by the ranks. Their seats are in the opposite order."""
    last = len(program.ranks) - 1
    for rank in program.ranks:
        flows = [
            {"from": last - ends[0], "to": last - ends[1], "is_send": end == 0, **counts[end]}
            for ends, counts in links.items()
            for end in (0, 1)
            if ends[end] == rank
        ]
        program.add("links", rank=rank, t_ns=t_ns, comm_id="c0", seat=last - rank, flows=flows, **fields)
