"""A job on torch's NCCL backend in which an op never completes, though every rank has made the same calls."""

import pytest

import commtrace
from diagnoses import HANG_TIMEOUT_S, check

JOB = ["workloads.py", "--backend", "nccl", "--steps", 3, "--width", 16]


@pytest.mark.parametrize(
    ("workload", "choice", "kind", "number"),
    [("ddp", "AllReduce:2", "all_reduce", 2), ("fsdp", "ReduceScatter:6", "reduce_scatter", 6)],
)
def test_the_incomplete_op_is_named_and_the_library_is_suspected(record, workload, choice, kind, number):
    options = ["--hang-timeout", HANG_TIMEOUT_S["gloo"]]
    path, _ = record(*JOB, workload, options=options, status=3, STAND_IN_INCOMPLETE=choice)
    for rank in commtrace.load(path).ranks:
        stuck = [op for op in rank.ops if op.kind == kind][number - 1]
        assert next(op for op in rank.ops if op.done_ns is None).key == stuck.key
    (finding,) = check(path)["findings"]
    assert (finding["kind"], finding["severity"], finding["culprits"]) == ("unexplained_hang", "error", [0, 1, 2, 3])
    assert f"{kind}({stuck.in_count} float32" in finding["message"]
    assert "Suspect the library" in finding["advice"]
    assert finding["key"] == list(stuck.key)
