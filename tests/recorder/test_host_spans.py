"""What the recorder sees between calls."""

import pytest

import commtrace
from diagnoses import forked
from support import run
from traces import site_of

JOB = "between_calls.py"


def record(folder, backend, *options):
    trace = folder / "trace.msgpack"
    run(["commtrace", "record", "-o", trace, *options, "--", *forked(JOB, backend, ranks=1)])
    return commtrace.load(trace).ranks[0]


def site(frame):
    return f"{frame['file'].rpartition('/')[2]}:{frame.get('line')}"


def lines(rank, kind):
    return [site(span["frames"][-1]) for span in rank.events("host_span") if span["kind"] == kind and "frames" in span]


def test_collections_loaders_compilations_and_samples_have_their_lines(tmp_path):
    rank = record(tmp_path, "gloo")
    assert rank.events("note") == []
    assert site_of(JOB, "# collects") in lines(rank, "gc")
    assert lines(rank, "compile") == [site_of(JOB, "# compiles")]
    assert lines(rank, "input").count(site_of(JOB, "# loads")) >= 3
    assert site_of(JOB, "# sleeps") in lines(rank, "sample")
    # Samples do not add to the stacks that tell call sites apart.
    frames = [frame for stack in rank.events("stack") for frame in stack["frames"]]
    assert site_of(JOB, "# sleeps") not in {site(frame) for frame in frames}


def test_nothing_is_sampled_outside_the_chosen_steps(tmp_path):
    assert record(tmp_path, "gloo", "--steps", "5..6").events("host_span") == []


@pytest.mark.gpu
def test_the_gpus_clocks_are_read(tmp_path):
    readings = record(tmp_path, "nccl").events("gpu_clocks")
    assert readings
    assert all(0 < it["sm_mhz"] <= it["max_sm_mhz"] and it["memory_mhz"] > 0 for it in readings)
