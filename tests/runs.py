"""Writes runs whose every time is known, and compares them with the installed executable."""

import json
from dataclasses import dataclass, field

from programs import Program
from support import run

MS = 1_000_000
MIB = 1 << 20


@dataclass(frozen=True)
class Call:
    """Compute, and then an op that takes `transfer_ms` from when its last rank is ready. Times are in ms."""

    site: str = "train.py:10"
    kind: str = "all_reduce"
    mib: int = 4
    compute_ms: float = 40
    transfer_ms: float = 10
    # How long a rank computes on before it waits for the op.
    overlap_ms: float = 0
    # More compute before it, by rank.
    late_ms: dict = field(default_factory=dict)
    group: int = 0


def gpu_run(steps, *, ranks=2, groups=(), marks=True, memory_mib=400, gpus=None, run=None, process=None):
    """A run on GPUs. Each of `steps` is a list of calls, and `groups` has the fields of those beside the world."""
    program = Program(ranks, backend="nccl")
    members = [program.ranks, *(group["ranks"] for group in groups)]
    for group in groups:
        program.group(**{"backend": "nccl"} | group)
    if run:
        program.lines.insert(0, {"event": "run", "world_size": ranks, **run})
    clock = dict.fromkeys(program.ranks, 1000 * MS)
    for rank in program.ranks:
        program.add("process", rank=rank, host="node0", pid=rank + 1, **process or {})
        program.add("device", rank=rank, kind="cuda", uuid=f"GPU-{rank % (gpus or ranks)}", tracks_completion=True)
        program.add(
            "communicator", rank=rank, t_ns=900 * MS, pg_id=0, duration_ns=500 * MS, memory_bytes=memory_mib * MIB
        )
    for calls in [[], *steps]:
        for call in calls:
            _add_call(program, call, members[call.group], clock)
        for rank in program.ranks if marks else []:
            program.add("step", rank=rank, t_ns=clock[rank])
    return program


def _add_call(program, call, members, clock):
    ready = {rank: clock[rank] + round((call.compute_ms + call.late_ms.get(rank, 0)) * MS) for rank in members}
    done = max(ready.values()) + round(call.transfer_ms * MS)
    for rank in members:
        key = program.op(
            rank, call.kind, call.mib * MIB // 4, group=call.group, is_async=True, t_ns=ready[rank], site=call.site
        )
        reached = ready[rank] + round(call.overlap_ms * MS)
        clock[rank] = max(reached, done)
        program.wait(rank, key, t_ns=reached)
        program.add("done", rank=rank, key=key, done_ns=done, duration_ns=done - ready[rank], queued_ns=0)
        program.add("waited", rank=rank, key=key, stalled_ns=clock[rank] - reached, reached_ns=reached)


def steady(*calls, steps=12, **options):
    return gpu_run([list(calls)] * steps, **options)


def compare(*arguments, status):
    result = run(["commtrace", "compare", *arguments, "--json"], status=status)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)
