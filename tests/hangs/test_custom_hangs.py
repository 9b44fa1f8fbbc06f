"""A real job with a custom op that one rank never finishes gets that rank, and the line of the op."""

import pytest

from diagnoses import check, marked_site
from support import run
from traces import site_of

JOB = "custom_faults.py"
FAULTS = {
    "loses_a_signal": "unexplained_hang",
    "stalls_before_sending": "unexplained_hang",
    "drops_the_handle": "never_waited",
    "swallows_an_error": "unexplained_hang",
}


def verdicts_and_sites(trace):
    return [(it["kind"], it["severity"], it["culprits"], it["site"]) for it in check(trace)["findings"]]


@pytest.mark.parametrize(("name", "kind"), FAULTS.items())
def test_the_rank_and_the_line_are_named(record, tmp_path, name, kind):
    recording = record(JOB, name, "gloo")
    assert recording.result.returncode == 3
    expected = [(kind, "error", [2], marked_site(JOB, name))]
    assert verdicts_and_sites(recording.trace) == expected
    assert "Rank 2 never finished custom op dispatch(64 uint8)" in check(recording.trace)["findings"][0]["message"]

    run(["commtrace", "minimize", recording.trace, "-o", tmp_path / "small"])
    assert verdicts_and_sites(tmp_path / "small") == expected
    assert check(tmp_path / "small")["ops"] < check(recording.trace)["ops"]


@pytest.mark.parametrize("name", ["loses_a_signal", "stalls_before_sending"])
def test_the_culprit_s_stack_shows_where_in_the_library_it_is(record, name):
    details = check(record(JOB, name, "gloo").trace)["findings"][0]["details"]
    assert details[0].startswith(f"rank 2's stack, innermost first: {site_of(JOB, '# spins')} spin")


@pytest.mark.gpu
def test_a_kernel_that_never_ends_is_named(record):
    name = "kernel_never_ends"
    recording = record(JOB, name, "nccl", ranks=3)
    assert recording.result.returncode == 3
    assert verdicts_and_sites(recording.trace) == [("unexplained_hang", "error", [2], marked_site(JOB, name))]
