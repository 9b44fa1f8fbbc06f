"""Runs that record into one folder, at the same time too, are never mixed."""

import commtrace
from diagnoses import forked, verdicts
from support import run, started
from traces import load_if_there


def all_reduces(trace):
    return [sum(op.kind == "all_reduce" for op in rank.ops) for rank in trace.ranks]


def test_each_record_command_watches_and_writes_its_own_job_alone(tmp_path):
    shards, gate = tmp_path / "shards", tmp_path / "gate"
    (out := tmp_path / "out").mkdir()

    def record(name, *rest):
        return ["commtrace", "record", "--dir", shards, "-o", out / name, *rest]

    def has_been_stuck_for_long():
        trace = load_if_there(shards)
        return trace and all(rank.events("stall") for rank in trace.ranks)

    # The healthy job's `record` starts first, so that the other's shards are not there before it.
    gated = ["sh", "-c", 'echo waiting; until [ -e "$0" ]; do sleep 0.1; done; exec "$@"', gate]
    healthy = record("healthy", "--hang-timeout", 5, "--", *gated, *forked("long_run.py", 5, ranks=2))
    with started(healthy) as first:
        first.until(lambda: first.result().stdout)
        with started(record("hung", "--", *forked("long_run.py", 5, "--skip", 2, ranks=2))) as second:
            second.until(has_been_stuck_for_long)
            gate.touch()
            assert first.process.wait(300) == 0, first.result().stderr
            second.process.terminate()
            second.process.wait(300)
    assert sorted(path.name for path in out.iterdir()) == ["healthy", "hung"]
    assert (all_reduces(commtrace.load(out / "healthy")), verdicts(out / "healthy")) == ([5, 5], [])
    assert all_reduces(commtrace.load(out / "hung")) == [3, 2]


def test_a_missing_shard_is_not_made_up_for_by_another_runs(tmp_path):
    # Nothing in the environment tells the two apart.
    env = {"COMMTRACE_DIR": tmp_path, "SLURM_JOB_ID": 7}
    for steps, lost_rank in ((2, 0), (3, 1)):
        earlier = set(tmp_path.iterdir())
        run(forked("long_run.py", steps, ranks=2), env)
        (lost,) = set(tmp_path.glob(f"*-rank{lost_rank}-*")) - earlier
        lost.unlink()
    assert all_reduces(commtrace.load(tmp_path)) == [3, 0]
    assert [all_reduces(commtrace.load(tmp_path, world)) for world in (1, 2)] == [[0, 2], [3, 0]]
