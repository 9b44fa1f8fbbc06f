"""A real gloo job, recorded before and after an edit."""

import pytest

from diagnoses import forked
from runs import MIB, compare
from support import run
from traces import site_of

SITE = site_of("resized.py", "all_reduce(gradients)")


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("resized") / "trace.msgpack" for _ in range(2)]
    for path, factor in zip(paths, [1, 4], strict=True):
        run(["commtrace", "record", "-o", path, "--", *forked("resized.py", factor, ranks=2)])
    return paths


def test_an_all_reduce_four_times_larger_is_a_regression_at_its_line(recordings):
    result = compare(*recordings, status=4)
    cause = result["causes"][0]
    assert (result["verdict"], result["comparable"]) == ("regression", True)
    assert (cause["kind"], cause["site"], cause["edit"]) == ("all_reduce", SITE, "resized")
    assert (cause["base"]["bytes"], cause["new"]["bytes"]) == (16 * MIB, 64 * MIB)
    assert [op["site"] for op in result["ops"] if op["edit"] != "unchanged"] == [SITE]
    assert SITE in run(["commtrace", "compare", *recordings], status=4).stdout.splitlines()[1]


def test_a_replay_has_the_ops_of_its_job_on_another_backend(recordings, tmp_path):
    run(["replay", recordings[0], "--backend", "cpu", "-o", tmp_path / "run.msgpack"])
    result = compare(recordings[0], tmp_path / "run.msgpack", status=None)
    assert result["warnings"][0] == "the runs are not comparable: backend is gloo in the base, and cpu in the new"
    assert [op["edit"] for op in result["ops"]] == ["unchanged"] * 3
    assert SITE in {op["site"] for op in result["ops"]}
