"""torch's symmetric-memory collectives are recorded as custom ops, with no change to the job."""

import pytest

import commtrace
from diagnoses import check, forked
from programs import replay
from support import run
from traces import never_waited, open_calls, site_of, unmatched_waits

ONE_SHOT = ("one_shot_all_reduce", "all_reduce", 1024)
EXPECTED = [
    ONE_SHOT,
    ("two_shot_all_reduce_", "all_reduce", 1024),
    ("_low_contention_all_gather", "all_gather", 1024),
    ("fused_all_gather_matmul", "all_gather", 16 * 32),
    ("fused_matmul_reduce_scatter", "reduce_scatter", 32 * 8),
    ONE_SHOT,
]


@pytest.mark.parametrize("hook", ["native", "portable"])
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_each_collective_is_recorded_once_and_replays(tmp_path, backend, hook):
    run(forked("symmetric.py", backend, ranks=2), {"COMMTRACE_DIR": tmp_path, "COMMTRACE_HOOK": hook}, timeout=120)
    on_gpu = backend == "nccl"
    for rank in commtrace.load(tmp_path).ranks:
        first, *ops, last = rank.ops
        assert (first.kind, {op.kind for op in ops}, last.kind) == ("all_reduce", {"custom"}, "all_reduce")
        found = [(op.name.removeprefix("symm_mem::"), op.like, op.in_count) for op in ops]
        assert found == EXPECTED + [ONE_SHOT] * on_gpu
        assert [op.out_count for op in ops if op.like == "all_gather"] == [2 * 1024, 2 * 16 * 32]
        assert [op.name for op in ops if op.is_async] == ["symm_mem::_low_contention_all_gather"]
        assert (unmatched_waits(rank), never_waited(rank), open_calls(rank)) == ([], [], [])
        assert ops[0].site == site_of("symmetric.py", "assert ops.one_shot_all_reduce")
        if on_gpu:
            assert [op.graph is not None for op in ops] == [False] * len(EXPECTED) + [True]
            assert all(op.done_ns for op in ops[:-1])

    diagnosis = check(tmp_path)
    assert diagnosis["findings"] == []
    assert ["symm_mem::nvshmem_put are not in the trace" in note for note in diagnosis["notes"]] == [True] * (
        not on_gpu
    )
    result = replay(tmp_path, "nccl" if on_gpu else "cpu", "--verify", "--pace", "none")
    assert (result["verified"], result["ops_skipped"]) == (True, 0)
    assert result["ops_replayed"] == 2 * (2 + len(EXPECTED) + 2 * on_gpu)
    assert {(op["name"], op["like"]) for op in result["custom_ops"]} == {(f"symm_mem::{n}", k) for n, k, _ in EXPECTED}
