"""Writes the trace that a job on a mesh would leave at any size, and compares traces op for op."""

import itertools
import math

from programs import Program, records, replay

WEIGHTS = 5040 * 4
# What a replay keeps of an op, and what does not change from run to run.
FIELDS = ("kind", "dtype", "in_count", "out_count", "async", "in_place", "reduce_op", "root", "peer", "member", "tag")


def mesh_job(names=True, **shape):
    """Two steps on a mesh whose axes, outermost first, are among dp, replicate, shard, tp, pp and ep."""
    program = Program(math.prod(shape.values()))
    cells = dict(zip(itertools.product(*map(range, shape.values())), program.ranks, strict=True))
    groups = {axis: {} for axis in shape}
    for at, axis in enumerate(shape):
        for cell in (cell for cell in cells if cell[at] == 0):
            members = [cells[(*cell[:at], place, *cell[at + 1 :])] for place in range(shape[axis])]
            pg_id = program.group(members, init="eager", **({"description": f"mesh_{axis}"} if names else {}))
            groups[axis] |= dict.fromkeys(members, (pg_id, members))
    side = program.group(program.ranks, backend="gloo")
    for cell, rank in cells.items():
        for pg_id in range(side + 1):
            program.add("new_group", rank=rank, pg_id=pg_id)
        stage = dict(zip(shape, cell, strict=True)).get("pp", 0)
        for _ in range(2):
            for axis in sorted(shape, reverse=True):
                TRAFFIC[axis](program, rank, *groups[axis][rank], WEIGHTS * (1 + stage))
            program.op(rank, "gather", 3, 0 if rank else 3 * len(cells), group=side, root=0)
            program.add("step", rank=rank)
    return program


def _replicas(program, rank, group, members, _):
    program.wait(rank, program.op(rank, "all_reduce", 1000, group=group, is_async=True))
    program.op(rank, "broadcast", 7, group=group, root=members[0])


def _shards(program, rank, group, members, weights):
    for _ in range(2):
        program.op(rank, "all_gather", weights // len(members), weights, group=group)
    program.op(rank, "reduce_scatter", weights, weights // len(members), group=group)
    program.op(rank, "all_gather", 20, 20 * len(members), group=group)


def _layers(program, rank, group, members, _):
    program.op(rank, "scatter", 8 * len(members) * (rank == members[0]), 8, group=group, root=members[0])
    for _ in range(4):
        program.op(rank, "all_reduce", 512, group=group)


def _stages(program, rank, group, members, _):
    at = members.index(rank)
    for kind, peer in (("recv", at - 1), ("send", at + 1), ("recv", at + 1), ("send", at - 1)):
        if 0 <= peer < len(members):
            program.wait(rank, program.op(rank, kind, 100 + at + peer, group=group, peer=members[peer]))


def _experts(program, rank, group, members, _):
    at, places = members.index(rank), range(len(members))
    sent, received = [4 * at + to for to in places], [4 * source + at for source in places]
    program.op(rank, "all_to_all", sum(sent), sum(received), group=group, in_splits=sent, out_splits=received)


TRAFFIC = {"dp": _shards, "shard": _shards, "replicate": _replicas, "tp": _layers, "pp": _stages, "ep": _experts}


def calls(trace):
    """Each rank's ops and waits, with each group given by its members."""
    lines = records(trace)
    members = {line["pg_id"]: line["ranks"] for line in lines if line["event"] == "group"}
    ranks = [[] for _ in range(lines[0]["world_size"])]
    for line in (line for line in lines if line["event"] in ("op", "wait")):
        seq, is_p2p, pg_id = line["key"]
        call = {name: line.get(name) for name in (*FIELDS, "in_splits", "out_splits")}
        ranks[line["rank"]].append(call | {"key": (seq, is_p2p, members[pg_id])})
    return ranks


def rescaled(trace, *options):
    """What a verified replay assumed, as one text, and its trace."""
    saved = trace.with_name("rescaled.msgpack")
    result = replay(trace, "cpu", "--verify", "--pace", "none", "-o", saved, "--force", *options)
    assert (result["status"], result["verified"], result["ops_skipped"]) == ("completed", True, 0)
    return "\n".join(result["assumptions"]), saved
