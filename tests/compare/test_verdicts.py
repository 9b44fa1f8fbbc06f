"""Verdicts, gates and exit codes, on runs whose every time is known."""

import pytest

from programs import Program
from runs import Call, compare, gpu_run, steady
from support import run

USUAL = Call()


def taking(step_ms):
    return Call(compute_ms=step_ms - USUAL.transfer_ms)


def hung():
    program = steady(USUAL)
    program.op(0, "all_reduce", 8, site="train.py:20")
    for rank in program.ranks:
        program.add("end", rank=rank, state="stalled")
    return program


@pytest.mark.parametrize(
    ("step_ms", "options", "verdict", "status"),
    [
        (56, [], "regression", 4),
        (44, [], "improvement", 0),
        (50.5, [], "same", 0),
        (52, [], "inconclusive", 0),
        (52, ["--strict"], "inconclusive", 1),
        (52, ["--run-noise", "0.1"], "same", 0),
        (52, ["--threshold", "3%"], "regression", 4),
        (56, ["--threshold", "20", "--strict"], "same", 0),
        (56, ["--run-noise", "10"], "inconclusive", 0),
    ],
)
def test_verdicts(save, step_ms, options, verdict, status):
    result = compare(*save(steady(USUAL), steady(taking(step_ms))), *options, status=status)
    assert (result["verdict"], result["passed"]) == (verdict, status == 0)
    assert result["interval"][0] < result["step_change"] == pytest.approx(step_ms / 50 - 1)


def test_warm_up_is_not_a_step(save):
    paths = save(steady(USUAL), gpu_run([[taking(ms)] for ms in [900, 200, 80, *[50] * 9]]))
    result = compare(*paths, status=0)
    assert (result["verdict"], result["step_change"], result["new"][0]["warm_up_steps"]) == ("same", 0, 3)
    assert compare(*paths, "--warmup", 2, status=0)["new"][0]["step_times_ms"][:2] == [80, 50]
    assert compare(*paths, "--steps", "1..3", status=0)["new"][0]["step_times_ms"] == [200, 80]


def test_a_replays_own_warm_up_is_left_out(save):
    result = compare(*save(steady(USUAL), steady(USUAL, run={"warm_up_steps": 4})), status=0)
    assert [result[side][0]["warm_up_steps"] for side in ("base", "new")] == [1, 4]


@pytest.mark.parametrize(
    ("slow", "verdict"),
    [
        ([7, 19, 31], "regression"),
        ([5, 9, 10, 22, 36, 38], "regression"),
        ([*range(2, 19)], "regression"),
        ([20], "inconclusive"),
    ],
    ids=["regular", "by chance", "a stretch near the start", "once"],
)
def test_slow_steps_count_and_are_named(save, slow, verdict):
    paths = save(steady(USUAL), gpu_run([[taking(200 if step in slow else 50)] for step in range(41)]))
    result = compare(*paths, status=None)
    assert (result["verdict"], result["new"][0]["slow_steps"]) == (verdict, slow)
    assert result["step_change"] == pytest.approx(3 * len(slow) / 40)
    assert f"Slow in {paths[1]}: step" in run(["commtrace", "compare", *paths], status=None).stdout


def test_an_op_of_the_warm_up_is_not_added_where_the_warm_ups_differ(save):
    once = Call("train.py:5", "broadcast", mib=1, compute_ms=0, transfer_ms=0.1)
    base, new = (gpu_run([[taking(50)], [once, taking(ms)], *[[USUAL]] * 20]) for ms in (500, 50))
    result = compare(*save(base, new), status=0)
    assert [result[side][0]["warm_up_steps"] for side in ("base", "new")] == [2, 1]
    assert {op["edit"] for op in result["ops"]} == {"unchanged"}


def test_one_step_has_no_interval_and_still_a_cause(save):
    result = compare(*save(steady(USUAL, steps=1), steady(taking(100), steps=1)), status=0)
    assert (result["verdict"], result["step_change"], result["interval"]) == ("inconclusive", pytest.approx(1), None)
    assert result["causes"][0]["cause"] == "compute"


def test_several_runs_measure_the_noise_between_them(save):
    def verdict(base, new, status):
        base, new = (save(*(steady(taking(ms)) for ms in side)) for side in (base, new))
        result = compare("--base", *base, "--new", *new, status=status)
        return result["verdict"], result["measures"][0]["noise"]["assumed"]

    assert verdict([50], [54], 4) == ("regression", True)
    assert verdict([45, 50, 55], [49, 54, 59], 0) == ("inconclusive", False)
    assert verdict([49.9, 50, 50.1], [51.9, 52, 52.1], 0) == ("same", False)


@pytest.mark.parametrize(("factor", "verdict", "status"), [(1, "same", 0), (1.08, "regression", 4)])
def test_a_pattern_that_all_runs_have_is_no_noise(save, factor, verdict, status):
    pattern = [50, 90, 40, 70, 45, 100, 60, 42, 80, 55]
    base, new, unrelated = (
        gpu_run([[taking(ms * by + step % 3 / 10)] for step, ms in enumerate(times)])
        for times, by in [(pattern, 1), (pattern, factor), (pattern[::-1], factor)]
    )
    assert compare(*save(base, new), status=status)["verdict"] == verdict
    assert compare(*save(base, unrelated), status=0)["verdict"] == "inconclusive"


def test_a_run_that_hung_is_never_the_same(save):
    healthy, stuck = save(steady(USUAL), hung())
    result = compare(healthy, stuck, status=3)
    assert (result["verdict"], result["passed"], result["step_change"]) == ("inconclusive", False, 0)
    assert compare(stuck, stuck, status=3)["verdict"] == "inconclusive"
    assert compare(stuck, healthy, status=0)["verdict"] == "inconclusive"
    text = run(["commtrace", "compare", healthy, stuck], status=3).stdout
    assert text.startswith(f"inconclusive: {stuck} hung or failed")


def test_a_hang_counts_where_the_trace_does_not_say_how_ranks_ended(save):
    program = steady(USUAL)
    program.op(0, "all_reduce", 8)
    assert compare(*save(steady(USUAL), program), status=3)["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ranks": 4}, "world size is 2 in the base, and 4 in the new"),
        ({"run": {"replay_backend": "cpu"}}, "backend is nccl in the base, and cpu in the new"),
        ({"run": {"replay_options": {"pace": "none"}}}, "--pace is not set in the base, and none in the new"),
        ({"gpus": 1}, "shared a GPU"),
        ({"run": {"fell_back": True}}, "fell back"),
        ({"run": {"ops_skipped": 3}}, "skipped 3 ops"),
    ],
)
def test_strict_fails_on_what_is_otherwise_a_warning(save, options, words):
    paths = save(steady(USUAL), steady(USUAL, **options))
    assert words in run(["commtrace", "compare", *paths]).stderr
    assert words in " ".join(compare(*paths, "--strict", status=1)["strict_failures"])


def test_two_different_jobs_are_not_comparable(save):
    result = compare(*save(steady(USUAL), steady(Call("serve.py:3", "all_to_all"))), status=0)
    assert not result["comparable"]
    assert "hardly an op in common" in result["warnings"][0]


def test_a_bandwidth_gate_sees_a_loss_that_compute_hides(save):
    def job(transfer_ms):
        hidden = Call("train.py:20", transfer_ms=transfer_ms, overlap_ms=30, group=1)
        return steady(USUAL, hidden, groups=[{"ranks": [0, 1], "description": "mesh_dp"}])

    paths = save(job(10), job(20))
    assert compare(*paths, status=0)["verdict"] == "same"
    result = compare(*paths, "--bandwidth-threshold", 10, status=4)
    gates = {it["pg_id"]: (it["verdict"], it["change"]) for it in result["measures"] if it["quantity"] == "bandwidth"}
    assert gates == {0: ("same", 0), 1: ("regression", pytest.approx(-0.5))}
    text = run(["commtrace", "compare", *paths, "--bandwidth-threshold", 10], status=4).stdout
    assert text.startswith("REGRESSION: bus bandwidth of group 1 (mesh_dp) -50.0%")
    assert "train.py:20" in text


@pytest.mark.parametrize(("memory_mib", "verdict", "status"), [(400, "same", 0), (412, "regression", 4)])
def test_a_memory_gate(save, memory_mib, verdict, status):
    paths = save(steady(USUAL), steady(USUAL, memory_mib=memory_mib))
    assert compare(*paths, "--memory-threshold", 2, status=status)["verdict"] == verdict


def untimed(count):
    program = Program(2)
    program.everywhere("all_reduce", count, site="train.py:10")
    return program


def test_traces_without_times_say_only_what_was_edited(save):
    paths = save(untimed(1024), untimed(4096))
    result = compare(*paths, status=0)
    assert (result["verdict"], result["step_change"], result["interval"]) == ("inconclusive", None, None)
    assert [(op["site"], op["edit"]) for op in result["ops"]] == [("train.py:10", "resized")]
    gated = compare(*paths, "--strict", "--bandwidth-threshold", 5, "--memory-threshold", 5, status=1)
    assert len(gated["strict_failures"]) == 3


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["A"], 2, "<NEW>"),
        (["--base", "A"], 2, "--new"),
        (["A", "B", "--threshold", "-5"], 2, "needed a percentage"),
        (["A", "B", "--threshold", "nan"], 2, "needed a percentage"),
        (["A", "missing"], 1, "missing"),
        (["--base", "A", "A", "--new", "B"], 1, "on one side twice"),
        (["A", "B", "--warmup", "12"], 1, "leaves nothing to measure"),
        (["A", "B", "--steps", "5..99"], 1, "has steps 0 to 11"),
        (["A", "B", "--junit", "A"], 1, "pass --force"),
        (["A", "B", "--json", "--junit", "-"], 1, "both need standard output"),
    ],
)
def test_mistakes_are_refused(tmp_path, arguments, status, words):
    for name in "AB":
        steady(USUAL).save(tmp_path, name)
    result = run(["commtrace", "compare", *arguments], status=status, cwd=tmp_path)
    assert (result.stdout, words in result.stderr) == ("", True), result.stderr
