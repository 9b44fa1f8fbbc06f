"""Writes runs whose every time is known, and compares them with the installed executable."""

import itertools
import json
import random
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


@dataclass(frozen=True)
class Pass:
    """A server's forward pass of one op, after a wait for work. Times are in ms."""

    phase: str = "decode"
    tokens: int = 8
    graph_mode: str = "full"
    compute_ms: float = 9
    idle_ms: float = 0
    late_ms: dict = field(default_factory=dict)
    # By rank, how much longer it waits for work.
    late_wake_ms: dict = field(default_factory=dict)
    # The ranks that have no request, and only take part in the op.
    dummies: tuple = ()


def prefill(tokens, ms_a_token=0.1, **fields):
    return Pass("prefill", tokens, "none", 9 + tokens * ms_a_token, **fields)


def server_run(passes, *, ranks=2, poll_ms=None, noise=0.0, seed=0):
    """With `poll_ms`, ranks wait for work in a small broadcast on gloo that often. A pass's transfer takes 1 ms."""
    program, dice = (
        gpu_run([], ranks=ranks, groups=[{"ranks": list(range(ranks)), "backend": "gloo"}]),
        random.Random(seed),
    )
    clock = dict.fromkeys(program.ranks, 1000 * MS)
    for rank in program.ranks:
        program.add("thread", rank=rank, id=0, idles_on="the message queue")
    for it in passes:
        for rank in program.ranks if it.idle_ms else []:
            start, clock[rank] = clock[rank], clock[rank] + round((it.idle_ms + it.late_wake_ms.get(rank, 0)) * MS)
            for at in range(start, clock[rank], round(poll_ms * MS)) if poll_ms else []:
                program.op(rank, "broadcast", 1, group=1, root=0, t_ns=at + 1000, site="scheduler.py:5")
                program.add("return", rank=rank, t_ns=at + round(poll_ms * MS / 2))
            program.add("host_span", rank=rank, kind="idle", start_ns=start, duration_ns=clock[rank] - start)
        compute_ms = it.compute_ms * dice.gauss(1, noise)
        late_ms = dict.fromkeys(it.dummies, 1 - compute_ms) | it.late_ms
        call = Call(
            "model.py:7", mib=4 if it.phase == "prefill" else 1, compute_ms=compute_ms, transfer_ms=1, late_ms=late_ms
        )
        _add_call(program, call, program.ranks, clock)
        for rank in program.ranks:
            phase, tokens = ("idle", 0) if rank in it.dummies else (it.phase, it.tokens)
            work = {"phase": phase, "graph_mode": it.graph_mode, "tokens": tokens}
            program.add("return", rank=rank, t_ns=clock[rank])
            program.add("step", rank=rank, t_ns=clock[rank], **work)
    # The host comes straight back from each op, and stops in its wait.
    lines, program.lines = program.lines, []
    for line in lines:
        if line["event"] == "wait":
            program.add("return", rank=line["rank"], t_ns=line["t_ns"])
            line["blocks"] = True
        program.lines.append(line)
    return program


def two_stages(wire_ms, *, is_eager=True, compute_ms=(10, 30), skew_ms=0, parts=1, steps=8):
    """Two hosts pass four messages forwards and four back. Each takes `wire_ms`, or the next of its list in that
    direction, behind the one before. A sender is done at once. Unless the data is eager, it waits for its receiver."""
    program, clock, skew = Program(2, backend="nccl"), [1000 * MS] * 2, [0, skew_ms * MS]
    wires = [itertools.cycle(it) for it in (wire_ms if isinstance(wire_ms, list) else [[wire_ms]] * 2)]

    def add(rank, kind, done):
        ready, key = clock[rank] + skew[rank], None
        for member in range(parts):
            key = program.op(rank, kind, MIB // 4, key=key, member=member, peer=1 - rank, t_ns=ready, site="train.py:7")
        program.wait(rank, key, t_ns=ready, blocks=True)
        program.add("return", rank=rank, t_ns=done + skew[rank])
        program.add("done", rank=rank, key=key, done_ns=done + skew[rank], duration_ns=done - clock[rank], queued_ns=0)
        program.add("waited", rank=rank, key=key, stalled_ns=done - clock[rank], reached_ns=ready)
        clock[rank] = done

    for rank in program.ranks:
        program.add("process", rank=rank, host=f"node{rank}", pid=1)
        program.add("device", rank=rank, kind="cuda", uuid=f"GPU-{rank}", tracks_completion=True)
        program.add("step", rank=rank, t_ns=clock[rank] + skew[rank])
    for _ in range(steps):
        for sender, receiver in ((0, 1), (1, 0)):
            free = 0
            for _ in range(4):
                clock[sender] += compute_ms[0] * MS
                free = max(clock[sender], free, 0 if is_eager else clock[receiver]) + round(next(wires[sender]) * MS)
                add(sender, "send", clock[sender])
                add(receiver, "recv", max(free, clock[receiver]))
                clock[receiver] += compute_ms[1] * MS
        for rank in program.ranks:
            program.add("step", rank=rank, t_ns=clock[rank] + skew[rank])
    return program


def compare(*arguments, status):
    result = run(["commtrace", "compare", *arguments, "--json"], status=status)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)
