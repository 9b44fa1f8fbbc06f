"""`replay --versus` and `--strict`, and what a replay's trace says of how it was run."""

import json
import signal
import sys
from pathlib import Path

import pytest

from programs import Program, records
from support import processes_using, run, started

MS = 1_000_000
REPLAY = Path(sys.executable).with_name("replay")


def stepping(ms, steps=6):
    program = Program(2, backend="gloo")
    for rank in program.ranks:
        program.add("step", rank=rank, t_ns=0)
        for step in range(1, steps + 1):
            program.op(rank, "all_reduce", 8, t_ns=step * ms * MS)
            program.add("return", rank=rank, t_ns=step * ms * MS)
            program.add("step", rank=rank, t_ns=step * ms * MS)
    return program


@pytest.fixture
def trace(tmp_path):
    return stepping(10).save(tmp_path)


def versus(trace, arm, *options, status, env=None):
    result = run(["replay", "--versus", arm, "--json", *options, "--", trace], env, status=status)
    return json.loads(result.stdout), result.stderr


def differences(result):
    return {it["what"]: (it["base"], it["new"]) for it in result["differences"]}


def test_the_arms_take_turns_and_a_slower_one_is_a_regression(trace, tmp_path, scratch):
    kept, junit = tmp_path / "runs", tmp_path / "report.xml"
    options = ["--backend", "cpu", "--pairs", 3, "--compute-scale", 1, "--keep", kept, "--junit", junit]
    result, stderr = versus(trace, "--compute-scale 12", *options, status=4, env={"TMPDIR": scratch})
    assert result["verdict"] == "regression"
    assert differences(result) == {"--compute-scale": ("1", "1 12")}
    order = [line.partition(" of ")[0] for line in stderr.splitlines() if " of 3: " in line]
    assert order == ["base 1", "new 1", "new 2", "base 2", "base 3", "new 3"]
    assert "<failure" in junit.read_text()
    assert list(scratch.iterdir()) == []
    sides = [word for side in ("base", "new") for word in (f"--{side}", *sorted(kept.glob(f"{side}-*")))]
    again = json.loads(run(["commtrace", "compare", *sides, "--json"], status=4).stdout)
    assert again["step_change"] == pytest.approx(result["step_change"])
    assert "base-1.msgpack exists" in run(["replay", trace, "--versus", "", "--keep", kept], status=1).stderr


def test_a_setting_reaches_the_second_arm_alone_and_a_note_is_said_once(trace, stand_in):
    result, stderr = versus(trace, "NCCL_ALGO='Tree,Ring'", "--pairs", 2, status=None, env=stand_in)
    assert differences(result) == {"NCCL_ALGO": (None, "Tree,Ring")}
    assert stderr.count("note: ranks share a GPU as threads") == 1


def test_an_arm_that_needs_processes_gives_them_to_both(trace, stand_in):
    result, _ = versus(trace, "--init eager", "--pairs", 1, status=None, env=stand_in)
    assert [it["setup"]["GPU sharing"] for it in result["base"] + result["new"]] == ["processes"] * 2
    assert result["comparable"]


def test_a_hang_ends_the_comparison_after_its_pair(tmp_path):
    program = Program(2)
    program.everywhere("all_reduce", 8)
    program.op(0, "all_reduce", 8)
    result, stderr = versus(program.save(tmp_path), "", "--backend", "cpu", "--hang-timeout", 1, status=3)
    assert (result["verdict"], len(result["base"]), len(result["new"])) == ("inconclusive", 1, 1)
    assert "HUNG" in stderr


def test_an_arm_that_cannot_run_says_why(trace):
    result = run(["replay", trace, "--backend", "cpu", "--versus", "--steps 90..99"], status=1)
    assert "--steps needs step 98" in result.stderr
    assert "run new 1 ended with exit code 1" in result.stderr


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (["--versus", "NCCL_ALGO"], "unexpected argument 'NCCL_ALGO'"),
        (["--versus", "--init soon"], "invalid value 'soon'"),
        (["--versus", "A='b"], "quote is not closed"),
        (["--versus", "--json"], "--json is for both arms"),
        (["--versus", "", "-o", "run.msgpack"], "cannot be used with"),
        (["--threshold", "3"], "add --versus"),
    ],
)
def test_a_wrong_arm_is_refused_before_anything_runs(trace, options, problem):
    assert problem in run(["replay", trace, *options], status=2).stderr


def test_an_interruption_gives_the_comparison_so_far_and_leaves_nothing(trace, scratch):
    command = ["commtrace", "replay", trace, "--backend", "cpu", "--versus", "", "--pairs", 9999, "--json"]
    with started(command, {"TMPDIR": scratch}) as running:
        running.until(lambda: "new 2 of" in running.result().stderr)
        running.process.send_signal(signal.SIGTERM)
        assert running.process.wait(60) == 130
        assert len(json.loads(running.result().stdout)["new"]) >= 2
    assert (processes_using(scratch), list(scratch.iterdir())) == ([], [])


def test_under_a_launcher_the_first_process_compares(mpirun, trace, stand_in):
    result = run([*mpirun, REPLAY, trace, "--versus", "NCCL_ALGO=Tree", "--pairs", 2, "--json"], stand_in, status=None)
    report = json.loads(result.stdout)
    assert (len(report["base"]), len(report["new"]), differences(report)) == (2, 2, {"NCCL_ALGO": (None, "Tree")})


def test_strict_fails_a_fall_back_but_not_a_chosen_cpu(trace, stand_in):
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    assert "fall back" in run(["replay", trace, "--strict", "--backend", "auto"], no_gpu, status=1).stderr
    run(["replay", trace, "--strict", "--backend", "cpu"], no_gpu)


def test_strict_fails_shared_gpus_alone(on_stand_in):
    result, _ = on_stand_in(stepping(1), "--strict", status=1)
    assert (result["status"], "shared a GPU" in result["error"]) == ("failed", True)
    assert on_stand_in(stepping(1), "--strict", status=0, STAND_IN_GPUS="ab")[0]["status"] == "completed"


def test_a_saved_run_says_how_it_was_run_and_a_strict_comparison_reads_that(tmp_path):
    program, saved, feed = stepping(1), tmp_path / "run.msgpack", tmp_path / "bencher.json"
    program.wait(0, [99, False, 0])
    options = ["--allow-skips", "--warmup", 2, "--pace", "recorded", "--verify", "-o", saved, "--bencher", feed]
    run(["replay", program.save(tmp_path), *options], {"CUDA_VISIBLE_DEVICES": ""})
    (about,) = records(saved, "run")
    assert (about["fell_back"], about["ops_skipped"], about["warm_up_steps"]) == (True, 1, 2)
    assert about["replay_options"] == {"verify": "true"}
    assert any("latency" in measures for measures in json.loads(feed.read_text()).values())
    failures = json.loads(run(["commtrace", "compare", saved, saved, "--strict", "--json"], status=1).stdout)
    assert "fell back" in str(failures["strict_failures"])
    assert "skipped 1 op" in str(failures["strict_failures"])
