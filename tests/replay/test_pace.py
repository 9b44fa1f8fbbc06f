"""The time between ops. On the real clock, a replay is held only to what it cannot beat.

The exact gaps are in plan's tests/gaps.rs, as planned, and in the engine's pause/tests.rs, as spent by a fake clock.
"""

import signal

import pytest

from programs import BACKENDS, Program, records, replay, show
from support import run, started

MS = 1_000_000


def stepping(own_ms, steps=6):
    """In each step every rank works for its own time, and then blocks in an all-reduce until the last has come."""
    program, step_ns = Program(len(own_ms), backend="gloo"), max(own_ms) * MS
    for rank, ms in enumerate(own_ms):
        program.add("step", rank=rank, t_ns=0)
        for step in range(steps):
            program.op(rank, "all_reduce", 8 + step, t_ns=step * step_ns + ms * MS)
            program.add("return", rank=rank, t_ns=(step + 1) * step_ns)
            program.add("step", rank=rank, t_ns=(step + 1) * step_ns)
    return program


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_hosts_gaps_are_spent_by_default(tmp_path, backend):
    result = replay(stepping([20, 5]).save(tmp_path), backend)
    assert (result["pace"], result["recorded_step_ms"]) == ("recorded", 20)
    assert result["wall_s"] + result["start_up_s"] > 0.119


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_streams_gaps_hold_up_its_ops_and_are_kept_in_the_run(tmp_path, backend):
    program, saved = Program(2), tmp_path / "run.msgpack"
    for rank in program.ranks:
        for _ in range(4):
            program.add("compute", rank=rank, duration_ns=30 * MS, stream=1)
            program.op(rank, "all_reduce", 8, stream=1)
            program.add("step", rank=rank, stream=1)
    replay(program.save(tmp_path), backend, "--compute-scale", "1=0.5", "-o", saved)
    spent = [(it["rank"], it["stream"], it["duration_ns"]) for it in records(saved, "compute")]
    assert spent == [(0, 1, 30 * MS)] * 4 + [(1, 1, 15 * MS)] * 4
    done = [it["done_ns"] for it in records(saved, "done") if it["rank"] == 0]
    assert done[-1] - done[0] > 89 * MS


# Each of these would take an hour if it failed.
@pytest.mark.parametrize("options", [["--pace", "none"], ["--max-gap", "0.01"], ["--compute-scale", "1=0"]])
def test_time_blocked_on_a_straggler_is_no_gap_and_its_own_can_be_cut(tmp_path, options):
    assert replay(stepping([1, 600_000]).save(tmp_path), "cpu", *options)["ops_replayed"] == 12


def test_a_long_gap_is_announced_and_can_be_interrupted(tmp_path):
    with started(["replay", stepping([600_000]).save(tmp_path), "--backend", "cpu"]) as running:
        running.until(lambda: "the longest gap is 600 s" in running.result().stderr)
        running.process.send_signal(signal.SIGTERM)
        assert running.process.wait(60) in (130, -signal.SIGTERM)


def test_what_minimize_drops_does_not_become_a_gap(tmp_path):
    program, small = stepping([600_000, 600_000]), tmp_path / "small.msgpack"
    for rank in program.ranks:
        program.op(rank, "all_reduce", 8 + rank, t_ns=4_000_000 * MS)
    run(["commtrace", "minimize", program.save(tmp_path), "-o", small])
    result = replay(small, "cpu", status=3)
    assert (result["status"], result["pace"]) == ("hung", "none")


@pytest.mark.parametrize(("steps", "chosen"), [("2..5", [2, 3, 4]), ("4..", [4, 5]), ("..2", [0, 1]), ("3", [3])])
def test_steps_are_picked(tmp_path, steps, chosen):
    saved = tmp_path / "run.msgpack"
    result = replay(stepping([2, 1]).save(tmp_path), "cpu", "--steps", steps, "--repeat", 2, "-o", saved)
    assert [op["in_count"] - 8 for op in records(saved, "op") if op["rank"] == 0] == chosen * 2
    assert (result["ops_skipped"], result["recorded_step_ms"]) == (0, 2)
    assert len(show(saved)["ranks"][0]["step_times"]) == 2 * len(chosen)


def test_a_message_that_crosses_the_edge_of_the_steps_is_left_out_on_both_ranks(tmp_path):
    program = Program(2)
    program.everywhere("all_reduce", 8)
    program.add("step", rank=1)
    for _ in range(3):
        program.wait(0, program.op(0, "send", 4, peer=1))
        program.wait(1, program.op(1, "recv", 4, peer=0))
        program.everywhere("all_reduce", 8)
        for rank in program.ranks:
            program.add("step", rank=rank)
    result = replay(program.save(tmp_path), "cpu", "--steps", "1..3")
    assert (result["status"], result["ops_replayed"], result["waits_matched"]) == ("completed", 4, 2)


def test_steps_before_a_hang_replay_without_it(tmp_path):
    program = stepping([1, 1], steps=3)
    program.op(0, "all_reduce", 8)
    program.add("end", rank=0, state="stalled")
    trace = program.save(tmp_path)
    assert replay(trace, "cpu", "--steps", "1..3")["status"] == "completed"
    assert replay(trace, "cpu", "--steps", "2..", status=3)["status"] == "hung"


@pytest.mark.parametrize(("options", "first"), [([], 0), (["--warmup"], 1), (["--warmup", "4"], 4)])
def test_warm_up_steps_run_and_are_not_measured(tmp_path, options, first):
    result = replay(stepping([1, 1]).save(tmp_path), "cpu", *options)
    assert result["ops_replayed"] == 12
    assert [row["max_bytes"] // 4 - 8 for row in result["op_table"]] == list(range(first, 6))


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--steps", "2..9"], 1, "has steps 0 to 5"),
        (["--steps", "6.."], 1, "has steps 0 to 5"),
        (["--steps", "3..3"], 2, "holds no step"),
        (["--steps", "1-3"], 2, "needed A..B"),
        (["--warmup", "6"], 1, "nothing to measure"),
        (["--compute-scale", "2=0.5"], 1, "names rank 2"),
        (["--compute-scale", "nan"], 2, "needed a factor"),
        (["--compute-scale", "0.5", "--pace", "none"], 1, "no gaps to change"),
        (["--max-gap", "soon"], 2, "seconds"),
    ],
)
def test_an_option_that_makes_no_sense_is_explained(tmp_path, options, status, words):
    trace = stepping([1, 1]).save(tmp_path)
    assert words in run(["replay", trace, "--backend", "cpu", *options], status=status).stderr
