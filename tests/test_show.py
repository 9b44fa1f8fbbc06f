"""Where `show` says that the time went, in traces whose every time is known."""

import itertools
import json

import pytest

from programs import Program, replay, show
from support import run

MS = 1_000_000
STEPS = 4


def overlapped(skew_ns=0):
    """Steps of 100 ms, in which a bucket is ready at 30 ms on rank 0 and at 50 on rank 1, and is done at 90.

    Both ranks compute until 60 ms and then wait for it. Their hosts are far ahead, and rank 1's clock may be off.
    """
    program = Program(2)
    program.group([0, 1], init="eager")
    for rank, (ready_ms, clock) in enumerate([(30, 10**12), (50, 10**12 + skew_ns)]):
        program.add("process", rank=rank, host=f"node{rank * bool(skew_ns)}")
        program.add("device", rank=rank, kind="cuda", uuid=f"GPU-{rank}", tracks_completion=True)
        program.add(
            "communicator", rank=rank, t_ns=clock - MS, pg_id=1, duration_ns=(rank + 1) * 500 * MS, memory_bytes=1 << 30
        )
        program.add("step", rank=rank, t_ns=clock)
        for step in range(STEPS):
            host, start = clock + 10 * step + 1, clock + 100 * step * MS
            key = program.op(rank, "all_reduce", 8, is_async=True, t_ns=host, site="train.py:7")
            program.wait(rank, key, t_ns=host + 1)
            program.add("step", rank=rank, t_ns=host + 2)
            program.add(
                "done", rank=rank, key=key, done_ns=start + 90 * MS, duration_ns=(90 - ready_ms) * MS, queued_ns=0
            )
            program.add("waited", rank=rank, key=key, stalled_ns=30 * MS, reached_ns=start + 60 * MS)
            program.add("reached", rank=rank, call_ns=host + 2, lag_ns=start + 100 * MS - host - 2)
    return program


def test_each_step_is_split_by_the_devices_times(tmp_path):
    summary = show(overlapped().save(tmp_path))
    assert summary["step_ms"] == 100
    for rank, hidden_ms in zip(summary["ranks"], [30, 10], strict=True):
        shares = {"step_ms": 100, "compute_ms": 70, "hidden_ms": hidden_ms, "exposed_ms": 30, "graphs_ms": 0}
        assert rank["step_times"] == [shares | {"step": step, "idle_ms": 0} for step in range(STEPS)]


def test_a_pause_shows_in_the_mean_step_of_every_report(tmp_path):
    program, now = Program(1, backend="gloo"), 0
    for ms in [900, 10, 10, 10, 10, 110]:
        program.op(0, "all_reduce", 8, t_ns=now + MS)
        program.add("return", rank=0, t_ns=now + 2 * MS)
        program.add("step", rank=0, source="optimizer", t_ns=(now := now + ms * MS))
    trace = program.save(tmp_path)
    replayed = replay(trace, "cpu", "--pace", "none")
    compared = json.loads(run(["commtrace", "compare", trace, trace, "--steps", "1..", "--json"]).stdout)["new"][0]
    for result, prefix in (show(trace), ""), (compared, ""), (replayed, "recorded_"):
        times = [result[f"{prefix}{name}step_ms"] for name in ("mean_", "", "p99_")]
        assert (times, result["step_source"]) == (pytest.approx([30, 10, 106]), "optimizer")
    text = run(["commtrace", "show", trace]).stdout
    assert "6 steps of 30.0 ms on average (median 10.0 ms, p99 106 ms), marked by the optimizer" in text
    assert ["0", "30.0", "ms", "29.0", "ms", "0", "1.00", "ms"] in [line.split() for line in text.splitlines()]


def test_a_decode_loop_has_a_pass_as_its_step(tmp_path):
    program, clock = Program(1), itertools.count(MS, MS)
    for tokens in [512, *range(1, 8)]:
        for _ in range(64):
            program.op(0, "all_reduce", tokens, site="model.py:9", t_ns=next(clock))
            program.add("return", rank=0)
        program.add("host_sync", rank=0, t_ns=next(clock))
        program.add("return", rank=0)
    summary = show(program.save(tmp_path))
    assert (summary["steps"], summary["step_ms"], summary["step_source"]) == (8, 65, "pattern")


@pytest.mark.parametrize("skew_ns", [0, -37 * MS, 3600_000 * MS])
def test_waiting_is_told_from_transfer_whatever_the_hosts_clocks_say(tmp_path, skew_ns):
    summary = show(overlapped(skew_ns).save(tmp_path), "--by-op", "--steps", "1..3")
    assert summary["ranks"][1]["clock_offset_ns"] == (-skew_ns or None)
    times = [(op["rank"], op["last_rank"], op["waiting_us"], op["transfer_us"]) for op in summary["op_times"]]
    assert times == [(0, 1, 20_000, 40_000), (1, 1, 0, 40_000)] * 2
    assert summary["late_ranks"] == [{"rank": 1, "last_in": 2, "of": 2, "delay_ms": 40}]
    (site,), (row,) = summary["sites"], summary["op_table"]
    assert (site["site"], site["transfer_ms"], site["waiting_ms"], site["exposed_ms"]) == ("train.py:7", 80, 20, 60)
    assert (row["count"], row["median_us"], row["waiting_us"]) == (2, 40_000, 10_000)


def test_a_group_that_was_never_used_is_listed_with_its_cost(tmp_path):
    trace = overlapped().save(tmp_path)
    summary = show(trace)
    assert summary["unused_groups"] == [1]
    assert summary["start_up"][1] == {
        "pg_id": 1,
        "init": "eager",
        "used": False,
        "time_s": 0.5,
        "memory_bytes": 1 << 30,
    }
    assert "1 group made and never used, for 1 GiB of GPU memory: 1" in run(["commtrace", "show", trace]).stdout


def test_on_gloo_a_wait_that_holds_the_host_is_exposed(tmp_path):
    program = Program(1, backend="gloo")
    program.add("step", rank=0, t_ns=0)
    key = program.op(0, "all_reduce", 8, is_async=True, t_ns=10 * MS)
    program.add("return", rank=0, t_ns=10 * MS)
    program.wait(0, key, t_ns=15 * MS)
    program.add("return", rank=0, t_ns=18 * MS)
    program.add("step", rank=0, t_ns=20 * MS)
    (step,) = show(program.save(tmp_path))["ranks"][0]["step_times"]
    assert (step["compute_ms"], step["hidden_ms"], step["exposed_ms"]) == (17, 5, 3)


def test_the_text_lists_every_step_and_op_on_request(tmp_path):
    text = run(["commtrace", "show", overlapped().save(tmp_path), "--by-step", "--by-op"]).stdout
    rows = [line.split() for line in text.splitlines()]
    assert ["3", "1", "100", "ms", "70.0", "ms", "10.0", "ms", "30.0", "ms"] in rows
    assert sum(row[-4:] == ["20.0", "ms", "40.0", "ms"] and "train.py:7" in row for row in rows) == STEPS


def test_many_groups_and_ranks_share_rows(tmp_path):
    program = Program(80)
    for first in range(40):
        group = program.group([first, first + 40], description="pair")
        for rank in (first, first + 40):
            key = program.op(rank, "all_reduce", 256, group=group)
            program.add("done", rank=rank, key=key, done_ns=9 * MS, duration_ns=(5 if first == 17 else 2) * MS)
            program.op(rank, "all_to_all", 8 * first + 2, group=group)
    lines = [line.split() for line in run(["commtrace", "show", program.save(tmp_path)]).stdout.splitlines()]
    text = "\n".join(map(" ".join, lines))
    assert "\n1-40 0, 40 pair 40 2\n" in text
    assert "\n0-79 finished 2 0 0 1.01 KiB to 2.23 KiB\n" in text
    assert "\nall_reduce 40 x 2 pair 1 KiB 40 2.00 ms 2.00 ms " in text
    assert " 18: 5.00 ms\n" in text
    assert "\nall_to_all 24 x 2 pair 264 B" in text
    assert len(lines) < 25
