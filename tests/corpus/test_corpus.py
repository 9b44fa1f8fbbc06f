"""`check`, `show` and `replay` on traces of real jobs, recorded on gloo and on NCCL. record.py makes them.

`UPDATE=1` writes the snapshots anew. They hold what the commands print, right or not; the other tests judge that.
"""

import os
import re

import pytest

from corpus.jobs import TRACES, all_jobs
from diagnoses import assert_cause, check, marked_sites
from programs import replay, show
from support import run

JOBS = all_jobs()
CURED = {"nccl-eager/faults.batch_before_init"}
FAULTS = [job for job in JOBS if job.expected and job.expected["severity"] != "none" and job.id not in CURED]
HEALTHY = [job for job in JOBS if job not in FAULTS and (job.is_twin or not job.script.endswith("slowdowns"))]


def each(jobs):
    return pytest.mark.parametrize("job", jobs, ids=lambda job: job.id)


def printed(verb, job):
    result = run(["commtrace", verb, job.trace.name], status=None, cwd=job.trace.parent)
    return f"$ commtrace {verb} {job.trace.name}\n{result.stdout}{result.stderr}[exit code {result.returncode}]\n"


def test_each_trace_is_a_jobs():
    assert set(TRACES.glob("*/*.msgpack")) == {job.trace for job in JOBS}


@each(JOBS)
def test_check_and_show_print_what_they_did(job):
    text, snapshot = f"{printed('check', job)}\n{printed('show', job)}", job.trace.with_suffix(".txt")
    if os.environ.get("UPDATE"):
        snapshot.write_text(text)
    assert text == snapshot.read_text()


@each(FAULTS)
def test_a_fault_gets_its_diagnosis(job):
    expected, diagnosis = job.expected, check(job.trace)
    findings = diagnosis["findings"]
    assert_cause(findings, expected, marked_sites(f"{job.script}.py", job.name))
    severity = expected["severity"] if diagnosis["finished"] else "error"
    assert severity in ("any", findings[0]["severity"])


@each(HEALTHY)
def test_a_healthy_job_has_no_finding(job):
    diagnosis = check(job.trace)
    assert (diagnosis["findings"], diagnosis["notes"], diagnosis["finished"]) == ([], [], True)


@each([job for job in JOBS if job.script == "steps"])
def test_steps_that_are_easy_to_miscount_are_counted_right(job):
    summary = show(job.trace)
    assert summary["steps"] == 10
    assert 100 <= summary["step_ms"] <= 200


@each([job for job in JOBS if job.name == "trains_in_thread"])
def test_a_job_that_trains_off_the_main_thread_is_measured_on_that_thread(job):
    summary = show(job.trace)
    assert summary["steps"] in (9, 10)
    assert 50 <= summary["step_ms"] <= 100
    assert replay(job.trace, "cpu", "--pace", "none")["status"] == "completed"


@each([job for job in JOBS if not job.expected])
def test_a_job_without_a_fault_replays_to_its_end(job):
    assert replay(job.trace, "cpu", "--pace", "none")["status"] == "completed"


@each([job for job in FAULTS if job.expected["seen"].get(job.backend) == "hangs" and "outside_ops" not in job.expected])
def test_a_job_that_hung_hangs_again(job):
    assert replay(job.trace, "cpu", "--pace", "none", status=3)["status"] == "hung"


def test_no_trace_names_the_machine_that_made_it():
    for job in JOBS:
        text = run(["commtrace", "export", job.trace, "--format", "jsonl", "-o", "-"]).stdout
        assert set(re.findall(r'"(?:file|library)":\s*"(/[^/"]*)', text)) <= {
            *("/job", "/site-packages", "/python", "/torchinductor")
        }, job.id
