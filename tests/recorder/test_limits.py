"""Recordings that are limited in size, or to some steps."""

import pytest

import commtrace
from diagnoses import check, forked, verdicts
from programs import replay
from support import run


def record(folder, options, *job, status=0):
    trace = folder / "trace.msgpack"
    result = run(
        ["commtrace", "record", "-o", trace, *options, "--", *forked("long_run.py", *job, ranks=2)], status=status
    )
    return trace, result.stderr


def test_a_bounded_recording_still_names_the_culprit(tmp_path):
    options = ["--max-size", "512KiB", "--hang-timeout", 2, "--dir", tmp_path / "shards"]
    trace, _ = record(tmp_path, options, 300, "--ops", 300, "--skip", 299, status=3)
    assert [shard.stat().st_size for shard in (tmp_path / "shards").iterdir()] == [512 << 10] * 2
    assert check(trace)["ops_before"] > 10_000
    assert verdicts(trace) == verdicts(tmp_path / "shards") == [("rank_stalled", "error", [1])]


def test_a_range_of_steps_checks_and_replays_whatever_comes_after(tmp_path):
    trace, _ = record(tmp_path, ["--steps", "3..7", "--hang-timeout", 2], 12, "--skip", 9, status=3)
    for rank in commtrace.load(trace).ranks:
        assert [(op.key.seq, op.site[:11]) for op in rank.ops if op.kind == "all_reduce"] == [
            (seq, "long_run.py") for seq in (4, 5, 6, 7)
        ]
    assert verdicts(trace) == [("interrupted", "warning", [])], "the last message arrives beyond the range"
    assert replay(trace, "cpu", "--verify", "--hang-timeout", 5)["status"] == "completed"


def test_a_job_that_ends_before_its_range_says_so(tmp_path):
    trace, stderr = record(tmp_path, ["--steps", "5.."], 2)
    assert "no op was recorded: steps 5.. were asked for, and the job ended after 2 step(s)" in stderr
    assert (commtrace.load(trace).ops, check(trace)["findings"]) == ([], [])


@pytest.mark.parametrize(
    ("option", "value", "problem"),
    [
        ("max_size", "100", "at least 512KiB"),
        ("max_size", "1,5GB", "such as 1GiB"),
        ("steps", "5..5", "no step"),
        ("steps", "3-7", "A..B"),
        ("steps", "-1", "A..B"),
        ("spool", "of", "absolute path"),
    ],
)
def test_a_bad_limit_is_refused(tmp_path, option, value, problem):
    with pytest.raises(ValueError, match=problem), commtrace.record(tmp_path, **{option: value}):
        pass
    flag = f"--{option.replace('_', '-')}={value}"
    assert problem in run(["commtrace", "record", flag, "--", "true"], status=2, cwd=tmp_path).stderr
