"""Steps of jobs whose optimizers step several times in each, or with no op between them."""

import pytest

import commtrace
from diagnoses import forked
from programs import show
from support import run


def record(folder, job, *options):
    trace = folder / "trace.msgpack"
    run(["commtrace", "record", "-o", trace, *options, "--", *forked("steps.py", job, ranks=2)])
    return trace


def numbers(trace):
    return [[step["step"] for step in rank["step_times"]] for rank in show(trace)["ranks"]]


@pytest.mark.parametrize(
    "job", ["parameter_groups", "gathered_groups", "adversaries", "local_steps", "offloaded_groups"]
)
def test_a_job_has_its_true_steps(tmp_path, job):
    summary = show(record(tmp_path, job))
    assert (summary["steps"], summary["step_source"]) == (10, "optimizer")


def test_a_range_and_a_tail_keep_the_jobs_numbers(tmp_path):
    trace = record(tmp_path, "adversaries", "--steps", "3..8")
    assert numbers(trace) == [[3, 4, 5, 6, 7]] * 2
    assert [op.key.seq for op in commtrace.load(trace).ranks[0].ops] == list(range(7, 17))
    run(["commtrace", "merge", trace, "--last", 6, "-o", tail := tmp_path / "tail.msgpack"])
    assert [steps[-2:] for steps in numbers(tail)] == [[6, 7]] * 2
