"""Real jobs that tempt a checker to blame the wrong rank. The corpus has their traces; these tests record them anew."""

import pytest

from corpus.jobs import faults
from diagnoses import assert_cause, check, marked_sites

SCRIPTS = ("harder_faults", "side_faults", "reported_faults")
# Each needs something of its own from the recorder. The others differ only in what `check` makes of them.
SHORT_LIST = {
    *("transposed", "skips_optimizer", "heartbeat_goes_on", "key_never_set", "finally_barrier", "late_to_init"),
    *("worker_raises", "threads_race", "creation_raises"),
    *("idle_listener", "all_compile", "all_checkpoint"),
}


def case(job):
    mark = pytest.mark.gpu if job.backend != "gloo" else () if job.name in SHORT_LIST else pytest.mark.long
    return pytest.param(job, id=job.id, marks=mark)


def recorded(record, job):
    flags = job.expected.get("flags", ())
    return record(f"{job.script}.py", job.name, job.backend.removesuffix("-eager"), *flags)


JOBS = [job for script in SCRIPTS for job in faults(script)]


@pytest.mark.parametrize("job", [case(job) for job in JOBS if job.expected["kinds"]])
def test_a_fault_gets_its_cause_and_a_hang_is_ended(record, job):
    recording = recorded(record, job)
    findings = check(recording.trace)["findings"]
    assert_cause(findings, job.expected, marked_sites(f"{job.script}.py", job.name))
    if job.expected["seen"].get(job.backend.removesuffix("-eager")) == "hangs":
        assert recording.result.returncode == 3
        assert f"error: {findings[0]['kind']}" in recording.result.stderr


HEALTHY = [job for job in JOBS if not job.expected["kinds"] and job.name != "evaluates_alone"]


@pytest.mark.parametrize("job", [case(job) for job in HEALTHY])
def test_a_healthy_job_outlasts_the_hang_timeout(record, job):
    recording = recorded(record, job)
    diagnosis = check(recording.trace)
    assert (diagnosis["findings"], diagnosis["finished"]) == ([], True)
    assert recording.result.returncode == (1 if job.name == "trains_in_thread" else 0)
