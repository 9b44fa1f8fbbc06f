"""The ops inside CUDA graphs, on a real GPU that no other job uses meanwhile."""

import json
import statistics

import pytest

import commtrace
from diagnoses import forked
from programs import records, replay, show
from support import run

pytestmark = pytest.mark.gpu


def record(tmp_path, way, ranks=1):
    """The trace, once the job has given the same result with the recorder and without."""
    trace, job = tmp_path / "trace.msgpack", forked("graphs.py", way, ranks=ranks)
    assert float(run(["commtrace", "record", "-o", trace, "--", *job]).stdout) == float(run(job).stdout)
    return trace


def timed_ops(trace):
    return [it for it in records(trace, "done") if it["rank"] == 0 and it.get("launch") and it["key"]]


@pytest.mark.parametrize("way", ["by_torch", "by_bindings", "piecewise", "reduce_overhead"])
def test_the_compute_in_a_graph_is_replayed(tmp_path, way):
    trace = record(tmp_path, way)
    assert len({it["launch"] for it in timed_ops(trace)}) >= 3
    job_ms = show(trace, "--steps", "6..")["step_ms"]
    assert job_ms > 5
    for backend, *options in (["nccl"], ["nccl", "--graphs", "off"], ["torch"], ["sim"]):
        assert replay(trace, backend, "--steps", "6..", *options)["step_ms"] > 0.9 * job_ms


def test_each_op_is_timed_where_it_stands(tmp_path):
    trace = record(tmp_path, "by_torch")
    wholes = {it["launch"]: it for it in records(trace, "done") if not it["key"]}

    def share(op):
        return 1 - (wholes[op["launch"]]["done_ns"] - op["done_ns"]) / wholes[op["launch"]]["duration_ns"]

    shares = [statistics.median(map(share, timed_ops(trace)[place::2])) for place in (0, 1)]
    assert shares == pytest.approx([1 / 7, 3 / 7], abs=0.03)


def test_two_ranks_time_the_same_launches(tmp_path):
    done = [it for it in records(record(tmp_path, "by_torch", ranks=2), "done") if it.get("launch") and it["key"]]
    assert all({2, 10, 18} <= {it["launch"] for it in done if it["rank"] == rank} for rank in (0, 1))


@pytest.mark.parametrize("way", ["changed", "allocating"])
def test_a_graph_that_cannot_be_copied_is_timed_as_a_whole(tmp_path, way):
    trace = record(tmp_path, way)
    assert (timed_ops(trace), len(commtrace.load(trace).ranks[0].events("graph_launch"))) == ([], 24)


def test_a_twin_that_hangs_tells_at_which_op(tmp_path):
    trace, job = tmp_path / "trace.msgpack", forked("graphs.py", "stuck", ranks=2)
    run(["commtrace", "record", "-o", trace, "--hang-timeout", 6, "--", *job], status=3)
    first, second = (op for op in commtrace.load(trace).ranks[0].events("op") if "graph" in op)
    assert [it["key"] for it in timed_ops(trace)] == [first["key"]]
    finding = json.loads(run(["commtrace", "check", trace, "--json"], status=3).stdout)["findings"][0]
    assert finding["key"] == second["key"]
