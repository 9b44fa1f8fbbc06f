"""A replay hangs where its job did, and finishes where its job did."""

import pytest

from diagnoses import FAULTS
from programs import replay

TIMEOUT = ("--hang-timeout", 10)


def status_of(recording, backend, *options):
    result = replay(recording.trace, backend, *TIMEOUT, *options, status=None)
    assert result["error"] is None
    assert bool(result["stuck"]) == bool(result["findings"]) == (result["status"] == "hung"), result
    return result["status"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_does_on_nccl_what_it_did_in_the_job(record, name):
    # The ranks that wait for a killed one were taken down by their launcher, and in a replay they wait on.
    expected = "completed" if FAULTS[name]["seen"]["nccl"] == "finishes" else "hung"
    assert status_of(record("faults.py", name, "nccl"), "nccl") == expected
    assert status_of(record("faults.py", name, "nccl", "--fixed"), "nccl") == "completed"


@pytest.mark.parametrize("name", [name for name in FAULTS if FAULTS[name]["seen"].get("gloo") == "hangs"])
def test_a_gloo_hang_is_reproduced_on_cpu(record, name):
    assert status_of(record("faults.py", name, "gloo"), "cpu") == "hung"
    assert status_of(record("faults.py", name, "gloo", "--fixed"), "cpu", "--verify") == "completed"


@pytest.mark.parametrize(("init", "expected"), [("lazy", "hung"), ("eager", "completed")])
def test_eager_init_mends_a_batch_before_init(record, backend, init, expected):
    recording = record("faults.py", "batch_before_init", backend)
    assert status_of(recording, "nccl" if backend == "nccl" else "cpu", "--init", init) == expected
