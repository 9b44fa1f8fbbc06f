"""Real jobs that ran for long: their tails, their excerpts, and shards that have dropped their oldest records."""

import pytest

import commtrace
from diagnoses import check, forked, verdicts
from programs import Program, replay, show
from support import run

STEPS, BATCH = 600, 300
STALLED = [("rank_stalled", "error", [1])]


def record(folder, *job, max_size, status):
    """The job's shards, and the file that was made of them."""
    shards, trace = folder / "shards", folder / "trace.msgpack"
    options = ["-o", trace, "--dir", shards, "--max-size", max_size, "--hang-timeout", 3 if status else 120]
    command = forked("long_run.py", STEPS, "--ops", BATCH, *job, ranks=2)
    run(["commtrace", "record", *options, "--", *command], status=status)
    return {"folder": shards, "file": trace}


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    return record(tmp_path_factory.mktemp("hung"), "--skip", STEPS - 1, max_size="1280KiB", status=3)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return record(tmp_path_factory.mktemp("healthy"), max_size="512KiB", status=0)


@pytest.fixture(params=["folder", "file"])
def form(request):
    return request.param


def errors(diagnosis):
    return [(found["kind"], found["culprits"], found["site"], found["key"]) for found in diagnosis["findings"]]


def merge_last(source, ops, target, status=0):
    return run(["commtrace", "merge", source, "--last", ops, "-o", target], status=status).stderr


def test_the_tails_name_the_culprit_that_the_whole_does(hung, form):
    tails, whole = check(hung[form]), check(hung[form], "--whole")
    assert (tails["tails_only"], whole["tails_only"]) == (True, False)
    assert verdicts(hung[form]) == STALLED
    assert errors(tails) == errors(whole)
    assert 10 * tails["ops"] < whole["ops"]
    assert tails["ops"] + tails["ops_before"] == whole["ops"] + whole["ops_before"]
    assert "only the ranks' last ops were read" in tails["notes"][0]


def test_a_death_does_not_hide_an_old_skip_that_did_not_hang(tmp_path):
    program = Program(3)
    for rank in program.ranks:
        for at in [at for at in range(60_001) if (rank, at) != (1, 31)][:60_000]:
            program.op(rank, "all_reduce", 4, site=f"train.py:{at % 3 + 1}", t_ns=at * 1000 + at * at % 997)
        program.add("end", rank=rank, state="died", signal=11 if rank == 0 else 15)
    run(["commtrace", "import", program.save(tmp_path), "-o", tmp_path / "trace.msgpack"])
    assert errors(check(tmp_path / "trace.msgpack"))[0][:3] == ("missing_op", [1], "train.py:2")


def test_an_excerpt_is_small_and_hangs_as_the_job_did(hung, form, tmp_path):
    small = tmp_path / "small.msgpack"
    merge_last(hung[form], 3 * BATCH, small)
    assert 10 * small.stat().st_size < hung["file"].stat().st_size
    assert all(BATCH < len(rank.ops) < 4 * BATCH for rank in commtrace.load(small).ranks)
    assert errors(check(small)) == errors(check(hung[form], "--whole"))
    result = replay(small, "cpu", "--pace", "none", "--verify", status=3)
    assert (result["status"], result["findings"][0]["culprits"]) == ("hung", [1])


def test_an_excerpt_of_a_healthy_job_keeps_its_step_numbers_and_finishes(healthy, tmp_path):
    small = tmp_path / "small.msgpack"
    merge_last(healthy["folder"], 5 * BATCH, small)
    assert verdicts(small) == []
    steps = [it["step"] for it in show(small)["ranks"][0]["step_times"]]
    assert 3 <= len(steps) <= 5
    assert steps[-1] == STEPS - 1
    assert replay(small, "cpu", "--verify")["ops_replayed"] == check(small)["ops"]


def test_an_excerpt_longer_than_the_trace_is_the_trace(healthy, tmp_path):
    merge_last(healthy["folder"], 10**9, tmp_path / "all.msgpack")
    assert (tmp_path / "all.msgpack").read_bytes() == healthy["file"].read_bytes()


@pytest.mark.parametrize("ops", ["0", "-5", "2k", "1.5", ""])
def test_an_excerpt_needs_a_number_of_ops(tmp_path, ops):
    assert "a number of ops above 0" in merge_last(tmp_path, ops, tmp_path / "small.msgpack", status=2)


def test_a_wrapped_job_is_checked_and_replayed_from_the_first_point_that_all_ranks_have(healthy, form):
    diagnosis = check(healthy[form])
    assert diagnosis["findings"] == []
    assert diagnosis["ops_before"] > diagnosis["ops"] > 10 * BATCH
    assert diagnosis["ops_before"] + diagnosis["ops"] == 2 * STEPS * (BATCH + 1)
    assert "the first point that all its ranks have" in diagnosis["notes"][0]
    result = replay(healthy[form], "cpu", "--pace", "none", "--verify")
    assert (result["status"], result["ops_replayed"], result["ops_skipped"]) == ("completed", diagnosis["ops"], 0)


def test_a_wrapped_hang_is_reproduced(hung):
    assert check(hung["folder"], "--whole")["ops_before"] > 0
    result = replay(hung["folder"], "cpu", "--pace", "none", status=3)
    assert (result["status"], result["findings"][0]["culprits"]) == ("hung", [1])
