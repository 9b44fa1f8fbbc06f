"""`check` on live jobs: a pause is no hang, and a disagreement is an error at once."""

import json

import pytest

from corpus.jobs import faults
from diagnoses import check, forked, verdicts
from support import run, started
from traces import site_of

SCRIPTS = ("faults", "harder_faults", "side_faults", "reported_faults")


def findings_so_far(folder):
    """There are none while the first shard has yet to come."""
    output = run(["commtrace", "check", folder, "--json"], status=None).stdout
    return json.loads(output)["findings"] if output else []


def first_of(kind, folder):
    return next((finding for finding in findings_so_far(folder) if finding["kind"] == kind and finding["site"]), None)


def case(job):
    is_short = job.name in ("evaluates_alone", "heartbeat_goes_on", "last_stage_skips", "threads_race")
    mark = pytest.mark.gpu if job.backend != "gloo" else () if is_short else pytest.mark.long
    return pytest.param(job, id=job.id, marks=mark)


@pytest.mark.parametrize("job", [case(job) for script in SCRIPTS for job in faults(script)])
def test_a_job_without_its_fault_has_no_error_while_it_runs_and_no_finding_after(tmp_path, job):
    errors = []
    with started(forked(*job.arguments, "--fixed"), {"COMMTRACE_DIR": tmp_path}) as running:

        def has_ended():
            errors.extend(finding for finding in findings_so_far(tmp_path) if finding["severity"] == "error")
            return running.process.poll() is not None

        running.until(has_ended)
    assert (errors, verdicts(tmp_path)) == ([], [])


def test_ranks_wait_for_a_busy_one_until_the_hang_timeout(tmp_path):
    with started(forked("side_faults.py", "stalls_beside_listener"), {"COMMTRACE_DIR": tmp_path}) as job:
        finding = job.until(lambda: first_of("waiting", tmp_path))
        assert (finding["severity"], finding["culprits"]) == ("warning", [2])
        assert "That is a hang only after 24 min" in finding["message"]
        assert run(["commtrace", "check", tmp_path, "--hosts"]).stdout == ""
        # A brief wait is no hang, whatever the timeout.
        job.until(lambda: verdicts(tmp_path, "--hang-timeout", 1) == [("rank_stalled", "error", [2])], 30)
        assert check(tmp_path, "--hang-timeout", 1)["findings"][0]["site"] == finding["site"]


def test_among_restarts_the_world_that_was_stuck_is_taken(tmp_path):
    hang = ["commtrace", "record", "--dir", tmp_path / "shards", "--hang-timeout", 4, "-o", tmp_path / "trace", "--"]
    run([*hang, *forked("faults.py", "skipped_step")], status=3)
    run(forked("faults.py", "skipped_step", "--fixed"), {"COMMTRACE_DIR": tmp_path / "shards"})
    result = run(["commtrace", "check", tmp_path / "shards"], status=3)
    assert "this is number 1, the last that was stuck" in result.stderr + " ".join(result.stdout.split())


def test_a_disagreement_is_an_error_long_before_the_timeout(tmp_path):
    with started(forked("harder_faults.py", "last_stage_skips"), {"COMMTRACE_DIR": tmp_path}) as job:
        finding = job.until(lambda: first_of("missing_op", tmp_path))
    assert (finding["severity"], finding["culprits"], finding["fault_in"]) == ("error", [3], "code")


def test_a_skip_that_does_not_hang_is_found_while_the_job_runs_and_after_it_is_killed(tmp_path):
    with started(forked("more_faults.py", "runs_out_of_step"), {"COMMTRACE_DIR": tmp_path}) as job:
        live = job.until(lambda: first_of("missing_op", tmp_path))
    for finding in (live, check(tmp_path)["findings"][0]):
        assert (finding["kind"], finding["culprits"], finding["confidence"]) == ("missing_op", [1], "proved")
        assert finding["site"] == site_of("more_faults.py", "all_reduce(accuracy)")
