"""Whether a change is put down to what was really changed."""

from dataclasses import replace

import pytest

from runs import MIB, Call, compare, gpu_run, steady
from support import run

FIRST, SECOND = Call("train.py:10"), Call("train.py:20", "all_to_all", mib=8)


def text(paths, status=4):
    return run(["commtrace", "compare", *paths], status=status).stdout.splitlines()


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        (
            [FIRST, replace(SECOND, transfer_ms=30)],
            "all_to_all at train.py:20 on group 0 transfers its 8 MiB more slowly: 30.0 ms a step, from 10.0 ms",
        ),
        (
            [replace(FIRST, mib=16, transfer_ms=30), SECOND],
            "all_reduce at train.py:10 on group 0 was resized from 4 MiB to 16 MiB",
        ),
        (
            [FIRST, Call("train.py:15", mib=1, compute_ms=0, transfer_ms=20), SECOND],
            "all_reduce at train.py:15 on group 0 was added: 1 a step, of 1 MiB",
        ),
        ([replace(FIRST, compute_ms=60), SECOND], "compute grew"),
    ],
    ids=["transfer", "resized", "added", "compute"],
)
def test_the_verdict_comes_first_and_then_its_one_cause(save, calls, cause):
    headline, *rest = text(save(steady(FIRST, SECOND), steady(*calls)))
    assert headline.startswith("REGRESSION: step time +20.0% (95% interval +")
    assert rest[:2] == [f"  +20.0 ms: {cause}", ""]


def test_a_removed_op(save):
    lines = text(save(steady(FIRST, replace(SECOND, compute_ms=0)), steady(FIRST)), status=0)
    assert lines[0].startswith("improvement")
    assert lines[1] == "  -10.0 ms: all_to_all at train.py:20 on group 0 was removed: 1 a step, of 8 MiB"


def test_a_late_rank_is_named_and_the_network_is_not_blamed(save):
    paths = save(steady(FIRST, SECOND, ranks=4), steady(FIRST, replace(SECOND, late_ms={2: 20}), ranks=4))
    _, cause, after, *_ = text(paths)
    assert (cause.partition(". ")[0], after) == ("  +20.0 ms: slow_rank on rank 2 (node0) at train.py:20", "")


def test_only_the_part_of_a_transfer_that_is_not_hidden_counts(save):
    base, new = (replace(FIRST, transfer_ms=ms, overlap_ms=20) for ms in (10, 35))
    (cause,) = compare(*save(steady(base), steady(new)), status=4)["causes"]
    assert (cause["cause"], cause["change_ms"]) == ("transfer", pytest.approx(15))


def test_the_change_is_split_by_kind_group_size_and_site(save):
    groups = [{"ranks": [0, 1]}]
    base, new = (steady(FIRST, replace(SECOND, group=1, transfer_ms=ms), groups=groups) for ms in (10, 30))
    breakdown = compare(*save(base, new), status=4)["breakdown"]
    for by, what in [("by_kind", "all_to_all"), ("by_group", 1), ("by_size", 8 * MIB), ("by_site", "train.py:20")]:
        assert (breakdown[by][0]["of"], breakdown[by][0]["change_ms"]) == (what, pytest.approx(20))


def test_lines_that_moved_are_no_edit(save):
    moved = steady(replace(FIRST, site="train.py:13"), replace(SECOND, site="train.py:23", mib=32))
    ops = compare(*save(steady(FIRST, SECOND), moved), status=0)["ops"]
    assert {op["site"]: op["edit"] for op in ops} == {"train.py:13": "unchanged", "train.py:23": "resized"}


def test_groups_are_known_by_their_members_when_their_ids_shift(save):
    def job(ids, transfer_ms):
        groups = [{"ranks": [0, 1, 2, 3]}] * (ids[0] - 1) + [{"ranks": [0, 1]}, {"ranks": [2, 3]}]
        calls = [replace(FIRST, group=ids[0]), replace(FIRST, group=ids[1], transfer_ms=transfer_ms)]
        return steady(*calls, SECOND, ranks=4, groups=groups)

    result = compare(*save(job([1, 2], 10), job([2, 3], 20)), "--bandwidth-threshold", 10, status=4)
    assert {op["edit"] for op in result["ops"]} == {"unchanged"}
    gates = {it["pg_id"]: it["verdict"] for it in result["measures"] if it["quantity"] == "bandwidth"}
    assert gates == {0: "same", 2: "same", 3: "regression"}


def test_versions_settings_and_labels_that_differ_are_listed(save):
    def job(versions, settings, commit):
        return steady(FIRST, process={"versions": versions, "settings": settings}, run={"labels": {"commit": commit}})

    base = job({"nccl": "2.27.5", "cuda": "12.8", "torch": "2.11.0"}, {}, "abc")
    new = job({"nccl": "2.28.9", "cuda": "12.8"}, {"NCCL_ALGO": "Tree"}, "def")
    assert [tuple(it.values()) for it in compare(*save(base, new), status=0)["differences"]] == [
        ("nccl", "2.27.5", "2.28.9"),
        ("NCCL_ALGO", None, "Tree"),
        ("label commit", "abc", "def"),
    ]


def test_times_that_only_one_side_has_are_no_cause(save):
    untimed = steady(FIRST, SECOND)
    untimed.lines = [line for line in untimed.lines if line["event"] not in ("done", "waited")]
    lines = text(paths := save(untimed, steady(replace(FIRST, compute_ms=60), SECOND)))
    assert (lines[0].startswith("REGRESSION: step time +20.0%"), lines[1]) == (True, "")
    assert f"{paths[0]} has no times for its ops, so a change cannot be traced to them." in lines


def without_steps(*more, slow_ms=10):
    """No stretch of its ops repeats."""
    calls = [Call(f"serve.py:{line}", mib=line, transfer_ms=slow_ms if line == 7 else 10) for line in range(1, 21)]
    return gpu_run([[*calls, *more]], marks=False)


def test_a_trace_without_steps_is_compared_op_by_op(save):
    result = compare(*save(without_steps(), without_steps(slow_ms=110)), status=4)
    assert (result["measures"][0]["quantity"], result["causes"][0]["site"]) == ("op_time", "serve.py:7")
    assert result["causes"][0]["change_ms"] == pytest.approx(100)


def test_op_by_op_an_op_that_is_issued_more_often_shows(save):
    ops = compare(*save(without_steps(), without_steps(Call("serve.py:7", mib=7))), status=None)["ops"]
    assert [(op["site"], op["edit"]) for op in ops if op["edit"] != "unchanged"] == [("serve.py:7", "added")]


def test_a_longer_run_is_not_a_slower_one(save):
    for marks in (True, False):
        paths = save(steady(FIRST, SECOND, marks=marks), steady(FIRST, SECOND, steps=40, marks=marks))
        result = compare(*paths, status=0)
        assert (result["verdict"], {op["edit"] for op in result["ops"]}) == ("same", {"unchanged"})


def test_a_large_job_gets_the_same_cause_as_a_small_one(save):
    calls = [replace(FIRST, compute_ms=1, transfer_ms=0.1)] * 100
    paths = save(*(steady(*calls, replace(SECOND, late_ms=late), ranks=8, steps=64) for late in ({}, {5: 40})))
    (cause,) = compare(*paths, status=4)["causes"]
    assert (cause["cause"], cause["ranks"][0]["rank"], cause["change_ms"]) == ("slow_rank", 5, pytest.approx(40))
