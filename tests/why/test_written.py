"""`why` on runs whose every time is known."""

import random

import pytest

from diagnoses import check
from programs import Program, show, why
from runs import MS, Call, gpu_run, steady, two_stages
from support import run

PAIRS = [{"ranks": ranks} for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]


def causes(program, folder, *options):
    found = why(program.save(folder), *options)["causes"]
    return [(it["kind"], it["ranks"], round(it["gain_ms"], 1)) for it in found if it["kind"] != "exposed_communication"]


def late(by_step, ranks=4, steps=21):
    return gpu_run([[Call(late_ms=by_step(step))] for step in range(steps)], ranks=ranks)


def test_the_report_leads_with_what_a_step_takes_and_would_take(tmp_path):
    path = late(lambda _: {2: 20}).save(tmp_path)
    lines = run(["commtrace", "why", path]).stdout.splitlines()
    assert lines[0].startswith("A step takes 70.0 ms on average")
    assert lines[0].endswith("it would take 50.0 ms, 1.40 times as fast.")
    assert lines[2] == "20.0 ms (29%): slow_rank on rank 2 (node0) at train.py:10"
    result = why(path)
    assert [(it["kind"], it["gain_ms"]) for it in result["causes"]] == [
        ("slow_rank", 20),
        ("exposed_communication", 10),
    ]
    parts = [(it["what"], it["site"], it["ranks"], it["ms"]) for it in result["critical_path"]]
    assert parts == [("host", "train.py:10", [2], 60), ("transfer", "train.py:10", [], 10)]


def test_a_transfer_that_compute_hides_is_not_exposed(tmp_path):
    (cause,) = why(steady(Call(transfer_ms=30, overlap_ms=25)).save(tmp_path))["causes"]
    assert (cause["kind"], cause["gain_ms"]) == ("exposed_communication", pytest.approx(5))


def test_a_rank_that_waited_for_another_is_no_cause(tmp_path):
    calls = [Call(group=1), Call(group=2, late_ms={3: 30}), Call("a.py:2", group=3), Call("a.py:2", group=4)]
    assert causes(steady(*calls, ranks=4, groups=PAIRS), tmp_path) == [("slow_rank", [3], 30)]


@pytest.mark.parametrize("ranks", [2, 3, 16])
def test_a_slow_stretch_has_its_steps(tmp_path, ranks):
    path = late(lambda step: {1: 20} if 6 <= step < 11 else {}, ranks).save(tmp_path)
    cause = next(it for it in why(path)["causes"] if it["kind"] == "slow_rank")
    assert (cause["ranks"], cause["steps"], cause["gain_ms"]) == ([1], [6, 7, 8, 9, 10], pytest.approx(5))
    assert [it["kind"] for it in why(path, "--steps", "12..")["causes"]] == ["exposed_communication"]


def test_ranks_that_hide_each_other_are_one_cause(tmp_path):
    assert causes(late(lambda _: dict.fromkeys(range(8), 20), 16), tmp_path) == [("slow_rank", [*range(8)], 20)]


def test_a_cause_that_another_hides_is_listed_and_mended(tmp_path):
    result = why(late(lambda _: {1: 40, 2: 10}, 8).save(tmp_path))
    slow = [(it["ranks"], it["gain_ms"]) for it in result["causes"] if it["kind"] == "slow_rank"]
    assert (slow, result["mended_step_ms"]) == ([([1], 30), ([2], 0)], 50)
    assert "it costs 10.0 ms" in result["causes"][-1]["message"]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("draw", [lambda dice: dice.uniform(0, 40), lambda dice: 60 * (dice.random() < 0.2)])
def test_chance_makes_no_rank_slow(tmp_path, seed, draw):
    dice = random.Random(seed)
    found = causes(late(lambda _: {rank: draw(dice) for rank in range(8)}, 8, steps=50), tmp_path)
    assert [it[:2] for it in found] == [("uneven_work", [])]


def test_a_slow_rank_shows_through_uneven_work(tmp_path):
    dice = random.Random(0)
    program = late(lambda _: {rank: dice.uniform(0, 20) + 15 * (rank == 5) for rank in range(8)}, 8, steps=50)
    assert {(kind, *ranks) for kind, ranks, _ in causes(program, tmp_path)} == {("slow_rank", 5), ("uneven_work",)}


@pytest.mark.parametrize(("kind", "cause"), [("gc", "gc_pauses"), ("input", "input_wait"), ("compile", "pauses")])
def test_what_the_recorder_timed_is_taken_out_first(tmp_path, kind, cause):
    program = late(lambda _: {1: 20})
    for step in range(21):
        frames = [{"file": "data.py", "line": 7}]
        start_ns = (1000 + 70 * step + 5) * MS
        program.add("host_span", rank=1, kind=kind, start_ns=start_ns, duration_ns=20 * MS, frames=frames)
    assert causes(program, tmp_path) == [(cause, [1], 20)]
    assert why(program.save(tmp_path))["causes"][0]["site"] == "data.py:7"


def test_slow_transfers_of_a_group_and_of_some_steps(tmp_path):
    calls = [Call(group=1), Call(group=2, transfer_ms=30), Call("a.py:2", mib=1)]
    assert causes(steady(*calls, ranks=4, groups=PAIRS), tmp_path) == [("slow_transfers", [2, 3], 20)]
    program = gpu_run([[Call(transfer_ms=50 if 8 <= step < 13 else 10)] for step in range(21)])
    cause = next(it for it in why(program.save(tmp_path))["causes"] if it["kind"] == "slow_transfers")
    assert (cause["steps"], cause["gain_ms"], cause["site"]) == ([8, 9, 10, 11, 12], pytest.approx(10), "train.py:10")


@pytest.mark.parametrize("skew_ms", [0, -37, 3600_000])
@pytest.mark.parametrize("wire_ms", [12, [[40, 80, 80, 80], [40]]], ids=["alike", "some queue in one direction"])
def test_messages_between_healthy_hosts_are_not_slow(tmp_path, skew_ms, wire_ms):
    program = two_stages(wire_ms, skew_ms=skew_ms)
    assert causes(program, tmp_path) == []
    assert (show(program.save(tmp_path))["ranks"][1]["clock_offset_ns"] or 0) == -skew_ms * MS


def test_a_link_that_is_slow_in_one_direction(tmp_path):
    program = two_stages([[80], [40]])
    for rank, key in enumerate(program.everywhere("barrier", t_ns=9000 * MS)):
        program.add("done", rank=rank, key=key, done_ns=9001 * MS, duration_ns=MS, queued_ns=0)
    assert causes(program, tmp_path) == [("slow_transfers", [], 160)]


def test_turns_on_a_shared_gpu_are_no_slow_transfers(tmp_path):
    calls = [Call(group=1, transfer_ms=0.1), Call(group=2, transfer_ms=4.5), Call("a.py:2", mib=1)]
    kinds = [[it[0] for it in causes(steady(*calls, ranks=4, groups=PAIRS, gpus=gpus), tmp_path)] for gpus in (4, 1)]
    assert kinds == [["slow_transfers"], []]


def on_device(kernel_ms, steps=12):
    """Hosts that run ahead, and wait for their devices at the end of each step."""
    program, now = Program(len(kernel_ms), backend="nccl"), MS
    for rank in program.ranks:
        program.add("device", rank=rank, kind="cuda", tracks_completion=True)
        program.add("step", rank=rank, t_ns=now)
    for _ in range(steps):
        done = now + (max(kernel_ms) + 5) * MS
        for rank, ms in enumerate(kernel_ms):
            key = program.op(rank, "all_reduce", 1024, t_ns=now + MS, site="train.py:3")
            program.add("return", rank=rank, t_ns=now + MS)
            program.add("done", rank=rank, key=key, done_ns=done, duration_ns=done - now - ms * MS, queued_ns=0)
            program.add("host_sync", rank=rank, t_ns=now + 2 * MS)
            program.add("return", rank=rank, t_ns=done)
            program.add("step", rank=rank, t_ns=done)
        now = done
    return program


def test_a_throttled_gpu_is_named_with_its_clock(tmp_path):
    program = on_device([40, 60, 40])
    for rank, mhz in enumerate([1980, 1300, 1980]):
        program.add("gpu_clocks", rank=rank, t_ns=0, sm_mhz=mhz, throttle=["thermal"] * (rank == 1))
    cause = why(program.save(tmp_path))["causes"][0]
    assert (cause["kind"], cause["ranks"], cause["gain_ms"]) == ("slow_rank", [1], pytest.approx(20))
    assert "on the device" in cause["message"]
    assert "ran at 1300 MHz and not 1980, with thermal throttling" in cause["message"]
    assert [(it["kind"], it["culprits"]) for it in check(program.save(tmp_path))["findings"]] == [("straggler", [1])]


def test_a_trace_without_steps_counts_as_one(tmp_path):
    calls = [Call(f"serve.py:{line}", mib=line, late_ms={1: 10}) for line in range(1, 21)]
    result = why(gpu_run([calls], marks=False, ranks=3).save(tmp_path))
    assert (result["steps"], result["causes"][-1]["kind"], result["causes"][-1]["ranks"]) == (None, "slow_rank", [1])


def test_a_rank_that_the_trace_lacks_stops_nothing(tmp_path):
    program = late(lambda _: {2: 20})
    program.lines = [line for line in program.lines if line.get("rank") != 0]
    result = why(program.save(tmp_path))
    assert result["simulated_step_ms"] == pytest.approx(70)
    assert any("nothing of rank 0" in note for note in result["notes"])


def test_a_trace_without_times_and_steps_that_it_lacks_are_refused(tmp_path):
    program = Program(2)
    program.everywhere("all_reduce", 4)
    assert "has no times" in run(["commtrace", "why", program.save(tmp_path)], status=1).stderr
    path = steady(Call()).save(tmp_path)
    assert "needs step 98" in run(["commtrace", "why", path, "--steps", "5..99"], status=1).stderr
