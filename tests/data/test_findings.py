"""`check` and `compare --data` on the jobs of jobs/wrong_numbers.py."""

import json
import socket

import pytest

import commtrace
from diagnoses import check
from support import run
from traces import site_of

BACKWARD, UPDATE, SCHEDULE = "# the backward pass", "# the optimizer's step", "# the schedule"
NON_FINITE = {
    "ddp_inf": ([2], 5, BACKWARD),
    "ddp_inf:portable": ([2], 5, BACKWARD),
    "ddp_with_views_inf": ([2], 5, BACKWARD),
    "fsdp_inf": ([2], 5, BACKWARD),
    "hsdp_inf": ([2], 5, BACKWARD),
    "pipeline_inf": ([0], 5, SCHEDULE),
    "pipeline_inf_target": ([3], 5, SCHEDULE),
    "nan_in_optimizer": ([2], 5, UPDATE),
    "overflow_in_sum": ([1, 2], 5, "# the sum"),
    "log_of_zero": ([2], 5, "# the logarithms"),
}
DIVERGED = {
    "ddp_apart": ([2], 5, "0.2.weight"),
    "ddp_with_views_apart": ([2], 5, "0.2.weight"),
    "hsdp_apart": ([0, 2], 5, "0.2.weight"),
    "by_hand_apart": ([2], 5, "0.2.weight"),
    "ddp_apart_late": ([2], 63, "0.2.weight"),
}
SCALED = ["scaled", "scaled_fused", "scaled_never_settles"]
HEALTHY = ["ddp", "ddp:portable", "ddp_with_views", "fsdp", "fsdp:portable", "hsdp", "zero", "pipeline", "by_hand"]
HEALTHY += ["fsdp_apart", "masks", "local_sgd", "averaged_each_step", "averaged_seldom", "uneven_epochs"]
PAIRS = {"ddp": (2, BACKWARD), "fsdp": (2, BACKWARD), "pipeline": (0, SCHEDULE)}
OTHERS = [f"{name}{variant}" for name in PAIRS for variant in ("_other", ":again", ":off")]
OTHERS += ["scaled_broken", "skips_by_itself", "never_averaged", "with_objects", "with_objects:again"]
TRAINING = [*NON_FINITE, *DIVERGED, *SCALED, *HEALTHY, *OTHERS]
DAMAGED = ["flips", "lone_flips", "no_lone_flips"]
MISUSES = ["writes_too_early", "sends_transposed"]


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)], scope="module")
def backend(request):
    return request.param


@pytest.fixture
def recorded(scenarios, backend):
    def of(name):
        names = next(it for it in (TRAINING, DAMAGED, MISUSES) if name in it)
        return scenarios("wrong_numbers.py", 4, backend, names, name)

    return of


def line(mark):
    return site_of("wrong_numbers.py", mark)


def about_data(trace):
    return [finding for finding in check(trace)["findings"] if "step" in finding]


def compare(base, new, *options, status):
    return json.loads(run(["commtrace", "compare", base, new, "--data", "--json", *options], status=status).stdout)


@pytest.mark.parametrize("name", NON_FINITE)
def test_a_nan_is_traced_to_its_rank_step_and_line(recorded, name):
    (finding,) = about_data(recorded(name).trace)
    ranks, step, mark = NON_FINITE[name]
    assert (finding["kind"], finding["severity"], finding["confidence"]) == ("non_finite", "error", "proved")
    assert (finding["culprits"], finding["step"], finding["site"]) == (ranks, step, line(mark))


def test_the_finding_shows_how_the_magnitude_grew_beside_the_others(recorded):
    (finding,) = about_data(recorded("overflow_in_sum").trace)
    shown = {1: "8.000", 2: "64.000", 3: "512.000", 4: "4096.000", 5: "3.28e4"}
    words = "step {}: the largest finite magnitude was {} on rank 1, 1.000 on the others"
    assert finding["details"] == [words.format(*it) for it in shown.items()]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_is_clean(recorded, name):
    trace = recorded(name).trace
    assert about_data(trace) == []
    assert all(any("output" in it for it in rank.events("data")) for rank in commtrace.load(trace).ranks)


@pytest.mark.parametrize("name", [*SCALED, "skips_by_itself"])
def test_a_skipped_overflow_is_only_a_note(recorded, name):
    diagnosis = check(recorded(name).trace)
    assert [it for it in diagnosis["findings"] if "step" in it or it["severity"] == "error"] == []
    assert any("skipped its optimizer's step" in note for note in diagnosis["notes"])
    assert name not in SCALED or recorded(name).result() >= 2


def test_a_scaler_does_not_hide_a_nan_that_stays(recorded):
    (finding,) = about_data(recorded("scaled_broken").trace)
    assert (finding["kind"], finding["severity"], finding["culprits"]) == ("non_finite", "error", [2])


@pytest.mark.parametrize("name", DIVERGED)
def test_replicas_that_part_are_named_with_the_step_and_the_parameter(recorded, name):
    (finding,) = about_data(recorded(name).trace)
    assert (finding["kind"], finding["severity"]) == ("replicas_diverged", "error")
    assert (finding["culprits"], finding["step"], finding["parameter"]) == DIVERGED[name]


def test_replicas_that_nothing_ever_averages_get_a_warning(recorded):
    (finding,) = about_data(recorded("never_averaged").trace)
    assert (finding["kind"], finding["severity"], finding["step"]) == ("replicas_diverged", "warning", 3)


def test_every_flip_and_swap_is_placed_in_one_run_where_others_hold_the_same(recorded):
    flips = recorded("flips")
    findings = [it for it in about_data(flips.trace) if it["kind"] == "data_mismatch"]
    found = sorted([op["step"], op["ranks"], op["site"]] for it in findings for op in it["wrong_ops"])
    assert found == [[step, [rank], line(f"  # {kind}")] for step, rank, kind in flips.result()]
    assert {it["fault_in"] for it in findings} == {"host"}
    assert run(["commtrace", "check", flips.trace, "--hosts"], status=3).stdout == f"{socket.gethostname()}\n"


def test_every_other_flip_and_swap_is_placed_by_a_good_run(recorded, tmp_path):
    good, bad = tmp_path / "good.msgpack", tmp_path / "bad.msgpack"
    for name, file in [("no_lone_flips", good), ("lone_flips", bad)]:
        run(["commtrace", "merge", recorded(name).trace, "-o", file])
    for step, rank, kind in recorded("lone_flips").result():
        found = compare(good, bad, "--steps", step, status=3)["first_difference"]
        assert [found[it] for it in ("step", "ranks", "site", "where")] == [step, [rank], line(f"  # {kind}"), "output"]


@pytest.mark.parametrize("backend", ["gloo"], indirect=True)
@pytest.mark.parametrize(("name", "mark"), zip(MISUSES, ["# the race", "# the transposed"], strict=True))
def test_a_misuse_of_a_buffer_is_not_blamed_on_the_host(recorded, name, mark):
    (finding,) = about_data(recorded(name).trace)
    assert [finding[it] for it in ("kind", "culprits", "site", "fault_in")] == [
        "data_mismatch",
        [2],
        line(mark),
        "code",
    ]


@pytest.mark.parametrize("name", PAIRS)
def test_runs_that_differ_by_one_element_are_told_apart_there(recorded, name):
    found = compare(recorded(name).trace, recorded(f"{name}_other").trace, status=3)["first_difference"]
    rank, mark = PAIRS[name]
    assert [found[it] for it in ("step", "ranks", "site", "where")] == [5, [rank], line(mark), "input"]
    assert found["key"] in [list(op.key) for op in commtrace.load(recorded(name).trace).ranks[rank].ops]


@pytest.mark.parametrize("name", [*PAIRS, "with_objects"])
def test_equal_runs_are_called_equal(recorded, name):
    comparison = compare(recorded(name).trace, recorded(f"{name}:again").trace, status=0)
    assert (comparison["first_difference"], comparison["unpaired_ops"]) == (None, [0, 0])
    assert comparison["compared_ops"] > 0


@pytest.mark.parametrize("name", PAIRS)
def test_the_job_computes_the_same_bits_and_without_the_option_nothing_is_kept(recorded, name):
    plain = recorded(f"{name}:off")
    assert [recorded(name).result(rank) for rank in range(4)] == [plain.result(rank) for rank in range(4)]
    assert "has no values" in run(["commtrace", "compare", plain.trace, plain.trace, "--data"], status=1).stderr


def test_values_survive_a_copy_and_a_cut_but_not_redaction(recorded, tmp_path):
    source = recorded("ddp_inf").trace
    for name, command in {"a.jsonl": ["export", "--format", "jsonl"], "last": ["merge", "--last", "30"]}.items():
        run(["commtrace", command[0], source, *command[1:], "-o", tmp_path / name])
        assert [(it["culprits"], it["step"]) for it in about_data(tmp_path / name)] == [([2], 5)]
    assert compare(source, tmp_path / "a.jsonl", status=0)["unpaired_ops"] == [0, 0]
    run(["commtrace", "merge", source, "--redact", "-o", tmp_path / "redacted"])
    events = {it["event"] for rank in commtrace.load(tmp_path / "redacted").ranks for it in rank.records}
    assert "op" in events
    assert not events & {"data", "update", "parameters"}
