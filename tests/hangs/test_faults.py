"""Real jobs with one bug each get the right diagnosis, and healthy ones get none."""

import pytest

from diagnoses import FAULTS, assert_cause, check, marked_site, marked_sites, verdicts
from support import WORKLOADS

MORE_FAULTS = [
    ("skipped_in_pair", 4, "missing_op", [3]),
    ("skipped_send", 3, "missing_op", [1]),
    ("only_members_create", 4, "group_mismatch", [2, 3]),
    ("raises", 3, "rank_died", [1]),
    ("terminated", 3, "rank_died", [2]),
]


def seen_on(name, backend):
    return FAULTS[name]["seen"].get(backend) or pytest.skip("needs CUDA graphs")


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_diagnosed(record, backend, name):
    expected, seen = FAULTS[name], seen_on(name, backend)
    recording = record("faults.py", name, backend)
    findings = check(recording.trace)["findings"]

    assert_cause(findings, expected, marked_sites("faults.py", name))
    assert findings[0]["severity"] == (expected["severity"] if seen == "finishes" else "error")
    if seen == "hangs":
        assert recording.result.returncode == 3
        assert f"error: {findings[0]['kind']}" in recording.result.stderr


@pytest.mark.parametrize("name", FAULTS)
def test_its_fixed_twin_has_no_finding(record, backend, name):
    seen_on(name, backend)
    recording = record("faults.py", name, backend, "--fixed")
    diagnosis = check(recording.trace)
    assert (recording.result.returncode, diagnosis["findings"], diagnosis["notes"]) == (0, [], [])


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_has_no_finding(record, backend, name):
    recording = record("workloads.py", name, backend)
    diagnosis = check(recording.trace)
    assert (recording.result.returncode, diagnosis["findings"], diagnosis["notes"]) == (0, [], [])
    assert diagnosis["ops"] > 0


@pytest.mark.parametrize(("name", "ranks", "kind", "culprits"), MORE_FAULTS)
def test_another_fault_is_diagnosed(record, backend, name, ranks, kind, culprits):
    trace = record("more_faults.py", name, backend, ranks=ranks).trace
    assert verdicts(trace) == [(kind, "error", culprits)]
    if site := marked_site("more_faults.py", name):
        assert check(trace)["findings"][0]["site"] == site


def test_uneven_batches_under_join_have_no_finding(record, backend):
    assert verdicts(record("more_faults.py", "joined", backend, "--fixed", ranks=3).trace) == []
