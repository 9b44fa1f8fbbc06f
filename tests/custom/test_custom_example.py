"""The example of dispatch and combine, recorded once and put through every command."""

import json
from pathlib import Path

import pytest

import commtrace
from diagnoses import check, forked
from programs import BACKENDS, records, replay, show
from support import python, run

EXAMPLE = Path(__file__).parents[2] / "examples" / "dispatch_combine.py"
RANKS, STEPS, ELEMENTS = 3, 5, 64 * 32


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("example") / "trace.msgpack"
    result = run(["commtrace", "record", "-o", path, "--", *forked(EXAMPLE, ranks=RANKS)])
    assert result.stdout.count("largest error 0.000") == STEPS
    return path


def named(trace, name):
    return [[op for op in rank.ops if op.name == name] for rank in commtrace.load(trace).ranks]


def test_it_is_healthy(trace):
    diagnosis = check(trace)
    assert (diagnosis["findings"], diagnosis["notes"], diagnosis["ops"]) == ([], [], RANKS * STEPS * 3)


def test_show_keeps_the_ops_apart_by_name(trace):
    summary = show(trace, "--by-op")
    assert [rank["ops"] for rank in summary["ranks"]] == [{"all_reduce": STEPS, "custom": 2 * STEPS}] * RANKS
    expected = {("all_reduce", None), ("all_to_all", "dispatch"), ("all_to_all", "combine")}
    for rows in (summary["op_table"], summary["sites"], summary["op_times"]):
        assert {(row["kind"], row["name"]) for row in rows} == expected
    assert "dispatch (custom)" in run(["commtrace", "show", trace]).stdout


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_replays_with_the_recorded_shares(trace, tmp_path, backend):
    result = replay(trace, backend, "--verify", "-o", tmp_path / "run")
    assert (result["verified"], result["ops_replayed"], result["ops_skipped"]) == (True, RANKS * STEPS * 3, 0)
    ran = [(op["name"], op["like"], op["ops"]) for op in result["custom_ops"]]
    assert ran == [(name, "all_to_all", RANKS * STEPS) for name in ("combine", "dispatch")]
    # The job's dispatch does not say what it receives, and its combine sends just that back.
    received = [[op.out_splits for op in ops] for ops in named(tmp_path / "run", "dispatch")]
    assert received == [[op.in_splits for op in ops] for ops in named(trace, "combine")]

    compared = json.loads(run(["commtrace", "compare", trace, tmp_path / "run", "--json"], status=None).stdout)
    assert {op["name"] for op in compared["ops"] if op["base"] and op["new"]} == {None, "dispatch", "combine"}


@pytest.mark.parametrize("ranks", [2, 6])
def test_it_replays_on_another_number_of_ranks(trace, tmp_path, ranks):
    result = replay(trace, "cpu", "--verify", "--ranks", ranks, "--data-parallel", 0, "-o", tmp_path / "run")
    assert (result["verified"], result["ops_replayed"], result["ops_skipped"]) == (True, ranks * STEPS * 3, 0)
    ops = [op for ops in named(tmp_path / "run", "dispatch") for op in ops]
    assert {(op.kind, op.like, op.in_count, len(op.in_splits)) for op in ops} == {
        ("custom", "all_to_all", ELEMENTS, ranks)
    }


def test_it_replays_at_another_size(trace, tmp_path):
    assert replay(trace, "cpu", "--verify", "--scale-sizes", 2, "-o", tmp_path / "run")["ops_skipped"] == 0
    before, after = (named(path, "dispatch")[0][0].in_splits for path in (trace, tmp_path / "run"))
    assert after == tuple(2 * share for share in before)


def test_json_lines_lose_nothing(trace, tmp_path):
    run(["commtrace", "export", trace, "--format", "jsonl", "-o", tmp_path / "trace.jsonl"])
    run(["commtrace", "import", tmp_path / "trace.jsonl", "-o", tmp_path / "back"])
    assert records(tmp_path / "back") == records(trace)
    assert commtrace.load(tmp_path / "back").ops == commtrace.load(trace).ops


def test_formats_without_custom_ops_get_the_kind_that_they_are_like(trace, tmp_path):
    script = run(["commtrace", "export", trace, "--format", "pytorch", "-o", "-"]).stdout
    lines = [line for line in script.splitlines() if "in place of custom op dispatch" in line]
    assert [line.count("dist.all_to_all_single(") for line in lines] == [1] * RANKS * STEPS
    run(["commtrace", "export", trace, "--format", "execution-trace", "-o", tmp_path / "nodes"])
    assert show(tmp_path / "nodes")["ranks"][0]["ops"] == {"all_reduce": STEPS, "all_to_all": 2 * STEPS}


def test_its_function_for_replays_is_an_all_to_all(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch, torch.distributed as dist\n"
        "from dispatch_combine import replay_exchange\n"
        "dist.init_process_group('gloo')\n"
        "rank = dist.get_rank()\n"
        "sent, received = [[0, 3], [2, 1]][rank], [[0, 2], [3, 1]][rank]\n"
        "input, output = torch.arange(3.0) + 10 * rank, torch.empty(sum(received))\n"
        "replay_exchange(dist.group.WORLD, output, input, received, sent)\n"
        "assert output.tolist() == [[10, 11], [0, 1, 2, 12]][rank], output\n"
        "dist.barrier()\n"
    )
    run(python("forked.py", 2, tmp_path / "job.py"), {"PYTHONPATH": EXAMPLE.parent})
