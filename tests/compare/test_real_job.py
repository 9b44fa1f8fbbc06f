"""A real gloo job before and after an edit. Its traces are stored, since a run beside other tests takes any time."""

from corpus.jobs import RESIZED
from runs import MIB, compare
from support import run
from traces import site_of

SITE = site_of("resized.py", "all_reduce(gradients)")
BEFORE, AFTER = (job.trace for job in RESIZED)


def test_an_all_reduce_four_times_larger_is_a_regression_at_its_line():
    result = compare(BEFORE, AFTER, status=4)
    cause = result["causes"][0]
    assert (result["verdict"], result["comparable"]) == ("regression", True)
    assert (cause["kind"], cause["site"], cause["edit"]) == ("all_reduce", SITE, "resized")
    assert (cause["base"]["bytes"], cause["new"]["bytes"]) == (16 * MIB, 64 * MIB)
    assert [op["site"] for op in result["ops"] if op["edit"] != "unchanged"] == [SITE]
    assert SITE in run(["commtrace", "compare", BEFORE, AFTER], status=4).stdout.splitlines()[1]


def test_a_replay_has_the_ops_of_its_job_on_another_backend(tmp_path):
    run(["replay", BEFORE, "--backend", "cpu", "-o", tmp_path / "run.msgpack"])
    result = compare(BEFORE, tmp_path / "run.msgpack", status=None)
    assert result["warnings"][0] == "the runs are not comparable: backend is gloo in the base, and cpu in the new"
    assert [op["edit"] for op in result["ops"]] == ["unchanged"] * 3
    assert SITE in {op["site"] for op in result["ops"]}
