"""`why` and `compare` on real jobs that lose time, each beside its twin that does not."""

import json

import pytest

from corpus.jobs import all_jobs
from diagnoses import marked_sites
from programs import replay, show, why
from runs import compare
from support import JOBS

SLOW = [job for job in all_jobs() if job.script.endswith("slowdowns") and not job.is_twin]
each = pytest.mark.parametrize("job", SLOW, ids=lambda job: job.id)
# Where ranks take turns on one GPU, the order of their turns changes a step by more than the causes do.
UNSHARED = [job for job in SLOW if job.backend == "gloo" or job.ranks == 1]
each_unshared = pytest.mark.parametrize("job", UNSHARED, ids=lambda job: job.id)


def losses(result):
    return [cause for cause in result["causes"] if cause["kind"] != "exposed_communication"]


@each
def test_the_cause_its_ranks_and_its_line(job):
    expected = json.loads((JOBS / f"{job.script}.json").read_text())[job.name]["causes"]
    found = losses(why(job.trace))[: len(expected)]
    assert [(it["kind"], it["ranks"]) for it in found] == [(*it["kinds"], it.get("ranks", [])) for it in expected]
    assert marked_sites(f"{job.script}.py", job.name) in ([], [found[0]["site"]])


@each_unshared
def test_the_gain_is_what_the_twin_wins(job):
    result, steps = why(job.trace), ("--steps", "2..")
    won = show(job.trace, *steps)["mean_step_ms"] - show(job.twin.trace, *steps)["mean_step_ms"]
    expected = json.loads((JOBS / f"{job.script}.json").read_text())[job.name]["causes"]
    gain = losses(result)[0]["gain_ms"] if len(expected) == 1 else result["mean_step_ms"] - result["mended_step_ms"]
    assert gain == pytest.approx(won, rel=0.15)


@each
def test_the_twin_loses_nothing_to_speak_of(job):
    result = why(job.twin.trace)
    assert [it for it in losses(result) if it["gain_ms"] > 0.05 * result["mean_step_ms"]] == []


@each_unshared
def test_it_is_a_regression_for_that_cause(job):
    result = compare(job.twin.trace, job.trace, status=4)
    assert result["causes"][0]["cause"] == losses(why(job.trace))[0]["kind"]


@each
def test_simulated_as_recorded_it_takes_as_long(job):
    result, report = why(job.trace), replay(job.trace, "sim", "--warmup", 2)
    assert result["simulated_step_ms"] == pytest.approx(result["mean_step_ms"], rel=0.01)
    assert report["mean_step_ms"] == pytest.approx(report["recorded_mean_step_ms"], rel=0.01)
    assert sum(part["ms"] for part in result["critical_path"]) == pytest.approx(result["mean_step_ms"], rel=0.03)
