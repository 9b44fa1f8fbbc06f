"""A few small traces for the tests of the command line, which care little for what is in them."""

from programs import Program
from runs import Call, steady


def healthy(**call):
    """Four ranks and 24 short steps."""
    return steady(Call(**{"mib": 1, "compute_ms": 1, "transfer_ms": 1} | call), steps=24, ranks=4)


def hung():
    """Rank 2 skips an op."""
    program = Program(4)
    for rank in program.ranks:
        program.add("process", rank=rank, host=f"node{rank // 2}", pid=100 + rank)
        for count in (1, 2, 3, 4) if rank != 2 else (1, 3, 4):
            program.op(rank, "all_reduce", count, site=f"train.py:{count}")
    return program
