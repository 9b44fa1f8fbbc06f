"""No finding rests on the absence of a kind of call that the recorder could not see."""

import pytest

from diagnoses import check, verdicts
from programs import Program

SECOND = 10**9


def drops_a_handle(program):
    program.everywhere("all_reduce", 4, is_async=True)
    return "finished"


def sends_first(program):
    for rank in program.ranks:
        keys = [program.op(rank, kind, 4, peer=1 - rank) for kind in ("send", "recv")]
        for key in keys:
            program.wait(rank, key)
    return "finished"


def stands_at(file):
    def stands(program):
        for rank in program.ranks:
            program.op(rank, "send", 4, peer=1 - rank, t_ns=SECOND)
            program.add("return", rank=rank, t_ns=SECOND + 1)
            frames = [{"file": file, "line": 9, "internal": "torch" in file}]
            program.add("stall", rank=rank, since_ns=2 * SECOND, threads=[{"frames": frames}], t_ns=20 * SECOND)
        return "stalled"

    return stands


def stands_after_all_is_done(program):
    for rank, key in zip(program.ranks, program.everywhere("all_reduce", 4, is_async=True), strict=True):
        program.wait(rank, key, blocks=True)
        program.add("return", rank=rank)
    return "stalled"


def differs_in_size(program):
    for rank in program.ranks:
        program.op(rank, "all_reduce", 4 + rank)
    return "finished"


def launches_a_graph(program):
    program.add("graph_capture", rank=0, graph=0)
    program.op(0, "all_reduce", 4, graph=0)
    program.op(1, "all_reduce", 4)
    return "finished"


def written(folder, job, unseen):
    program = Program(2, backend="nccl")
    for rank in program.ranks:
        program.add("process", rank=rank, unseen=unseen)
    state = job(program)
    for rank in program.ranks:
        program.add("end", rank=rank, state=state, t_ns=30 * SECOND)
    return program.save(folder)


@pytest.mark.parametrize(
    ("job", "unseen", "kind", "instead"),
    [
        (drops_a_handle, "waits", "never_waited", []),
        (sends_first, "batches", "p2p_cycle", []),
        (launches_a_graph, "launches", "missing_op", []),
        (stands_at("train.py"), "waits", "rank_stalled", [("unexplained_hang", "error", [])]),
        (stands_after_all_is_done, "ops", "rank_stalled", [("unexplained_hang", "error", [])]),
        (
            stands_at("torch/distributed/distributed_c10d.py"),
            "creations",
            "rank_stalled",
            [("unexplained_hang", "error", [])],
        ),
    ],
)
def test_a_finding_that_an_unseen_call_could_have_caused_is_withheld(tmp_path, job, unseen, kind, instead):
    assert kind in [found["kind"] for found in check(written(tmp_path, job, []))["findings"]]
    findings = check(written(tmp_path, job, [unseen]))["findings"]
    assert [(it["kind"], it["severity"], it["culprits"]) for it in findings] == instead


@pytest.mark.parametrize(
    ("job", "unseen"),
    [
        (differs_in_size, ["ops", "waits", "batches", "creations", "launches"]),
        (drops_a_handle, ["creations", "launches"]),
        (stands_after_all_is_done, ["waits", "batches", "launches"]),
        (stands_at("train.py"), ["creations"]),
    ],
)
def test_any_other_finding_stands(tmp_path, job, unseen):
    assert verdicts(written(tmp_path, job, unseen)) == verdicts(written(tmp_path, job, [])) != []
