"""The steps of real DeepSpeed, which steps its optimizer once for each parameter group."""

import importlib.util

import pytest

import commtrace
from diagnoses import check, verdicts
from programs import show
from support import JOBS, run, torchrun

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs the dependency group `frameworks`"),
]


def record(folder, *job, options=()):
    trace = folder / "trace.msgpack"
    env = {"DS_ACCELERATOR": "cpu", "TRITON_CACHE_DIR": folder}
    command = ["commtrace", "record", "-o", trace, *options, "--", *torchrun("zero.py", *job, ranks=2)]
    assert "commtrace: " not in run(command, env, cwd=JOBS, timeout=900).stderr
    return trace


@pytest.mark.parametrize(
    ("job", "source", "marks"),
    [(["2"], "framework", 8), (["2", "--no-engine-marks"], "optimizer", 16), (["3"], "framework", 8)],
)
def test_a_boundary_of_gradient_accumulation_is_a_step(tmp_path, job, source, marks):
    trace = record(tmp_path, *job)
    summary = show(trace)
    assert (summary["steps"], summary["step_source"], verdicts(trace)) == (8, source, [])
    assert [len(rank.events("step")) for rank in commtrace.load(trace).ranks] == [marks] * 2
    assert all(step["step_ms"] >= 100 for rank in summary["ranks"] for step in rank["step_times"][1:])


def test_a_range_counts_the_steps_and_not_the_groups(tmp_path):
    summary = show(record(tmp_path, "1", "--no-engine-marks", options=["--steps", "3..6"]))
    assert [[step["step"] for step in rank["step_times"]] for rank in summary["ranks"]] == [[3, 4, 5]] * 2


def test_its_loss_scalers_overflows_are_no_error(tmp_path):
    diagnosis = check(record(tmp_path, "2", "--fp16", "--steps", "3", options=["--data"]))
    assert diagnosis["findings"] == []
    assert any("as a loss scaler does" in note for note in diagnosis["notes"])


def test_an_infinite_batch_is_traced_to_its_rank(tmp_path):
    (finding,) = check(record(tmp_path, "3", "--inf-at", "5", options=["--data"]))["findings"]
    assert (finding["kind"], finding["culprits"], finding["step"]) == ("non_finite", [1], 5)


def test_stage_two_skips_that_step_and_a_note_says_whose_it_was(tmp_path):
    diagnosis = check(record(tmp_path, "2", "--inf-at", "5", options=["--data"]))
    assert diagnosis["findings"] == []
    assert any("on rank 1 in step 5" in note for note in diagnosis["notes"])
