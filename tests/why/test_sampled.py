"""Traces in which only some steps and graph launches have times from the GPU give what whole ones do."""

import json

import pytest

from programs import Program, records, replay, show, why
from runs import MIB, MS, compare
from support import run

US = 1000
SAMPLE = {0, 1, 2, 3, 11, 22, 37}


def ranks_on_gpus():
    program = Program(2, backend="nccl")
    for rank in program.ranks:
        program.add("process", rank=rank, host="node0", pid=rank + 1, hook="native")
        program.add("device", rank=rank, kind="cuda", uuid=f"GPU-{rank}", tracks_completion=True)
    return program


def end_step(program, host, device, marks):
    """Each host waits for its device, and ends the step. Returns when the next begins."""
    for rank in program.ranks:
        program.add("host_sync", rank=rank, t_ns=host[rank] + US, stream=0, site="train.py:30")
        program.add("return", rank=rank, t_ns=device)
        if marks:
            program.add("step", rank=rank, t_ns=device + US)
            program.add("reached", rank=rank, call_ns=device + US, lag_ns=0)
    return device + US


def eager(timed=None, slow_ms=0, transfer_ms=2, pauses=(), rows=lambda step: 4, marks=True, stalls=(), jams=()):
    """Three times a step, each device computes for a ms a row, rank 1's for longer, and then they all-reduce.

    In the steps of `stalls` rank 1's device loses 96 ms before the second op, and in those of `jams` its transfer does.
    """
    program, now = ranks_on_gpus(), 1000 * MS
    for step in range(48):
        host = [now + (50 * MS if step in pauses and rank == 0 else 0) for rank in program.ranks]
        if step in pauses:
            program.add("host_span", rank=0, kind="gc", start_ns=now, duration_ns=50 * MS)
        free = list(host)
        for layer in range(3):
            ready = [free[rank] + (rows(step) + layer + rank * slow_ms) * MS for rank in program.ranks]
            ready[1] += 96 * MS if step in stalls and layer == 1 else 0
            done = max(ready) + (transfer_ms + (96 if step in jams and layer == 1 else 0)) * MS
            for rank in program.ranks:
                host[rank] += 20 * US
                key = program.op(rank, "all_reduce", rows(step) * MIB, t_ns=host[rank], site="train.py:20")
                program.add("return", rank=rank, t_ns=host[rank])
                times = {"done_ns": done, "duration_ns": done - ready[rank], "queued_ns": 0}
                program.add("done", rank=rank, key=key, **times if timed is None or step in timed else {})
            free = [done, done]
        now = end_step(program, host, done + 3 * MS, marks)
    return program


def graphs(twins=(1, 9, 17), slow_ms=0, event_us=2, stalls=()):
    """A step launches a graph that computes for 4 ms before each of two ops of 1 ms, and for 2 ms after them."""
    program, now, keys = ranks_on_gpus(), 1000 * MS, []
    for rank in program.ranks:
        program.add("graph_capture", rank=rank, graph=0)
        keys = [program.op(rank, "all_reduce", MIB, graph=0, site=f"model.py:{line}") for line in (5, 6)]
    for step in range(24):
        event = event_us * US if step in twins else 0
        late_ms = slow_ms + (24 if step in stalls else 0)
        layer = (5 + late_ms) * MS + 2 * event
        end = now + 2 * layer + 2 * MS
        for rank in program.ranks:
            program.add("graph_launch", rank=rank, graph=0, t_ns=now, site="serve.py:9")
            program.add("return", rank=rank, t_ns=now)
            for place, key in enumerate(keys if step in twins else [], start=1):
                took = (1 + (0 if rank else late_ms)) * MS + event
                program.add("done", rank=rank, key=key, launch=step + 1, done_ns=now + place * layer, duration_ns=took)
            program.add("done", rank=rank, key=None, launch=step + 1, done_ns=end, duration_ns=end - now, queued_ns=0)
        now = end_step(program, [now, now], end, marks=True)
    return program


def simulated_ms(trace, *options):
    return replay(trace, "sim", *options)["mean_step_ms"]


def causes(trace, *options):
    return {it["kind"]: (it["ranks"], pytest.approx(it["gain_ms"], rel=0.02)) for it in why(trace, *options)["causes"]}


@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize(
    ("options", "step_ms"),
    [
        ([], 24),
        (["--compute-scale", "0.5"], 15),
        (["--steps", "25..30"], 24),
        (["--steps", "25..30", "--pace", "none"], 6),
    ],
)
def test_an_untimed_step_is_replayed_like_a_timed_one(tmp_path, options, step_ms, marks):
    assert simulated_ms(eager(SAMPLE, marks=marks).save(tmp_path), *options) == pytest.approx(step_ms, rel=0.01)


def test_it_borrows_from_a_step_of_its_own_size(tmp_path):
    trace = eager(SAMPLE, rows=lambda step: 40 if step % 3 == 2 else 4).save(tmp_path)
    for steps, step_ms in (("29..30", 132), ("30..32", 24)):
        assert simulated_ms(trace, "--steps", steps) == pytest.approx(step_ms, rel=0.01)


def test_a_trace_that_begins_in_untimed_steps_borrows_from_later_ones(tmp_path):
    assert simulated_ms(eager({30}).save(tmp_path), "--steps", "2..") == pytest.approx(24, rel=0.01)


@pytest.mark.parametrize(
    ("fault", "cause"), [({"slow_ms": 5}, "slow_rank"), ({"pauses": (6, 15, 28, 41)}, "gc_pauses")], ids=str
)
@pytest.mark.parametrize("options", [[], ["--steps", "24..36"]])
def test_why_finds_the_same_causes(tmp_path, fault, cause, options):
    whole, sampled = (eager(timed, **fault).save(tmp_path, f"{bool(timed)}.jsonl") for timed in (None, SAMPLE))
    found = {it["kind"]: (it["ranks"], it["gain_ms"]) for it in why(sampled, *options)["causes"]}
    assert cause in found
    assert found == causes(whole, *options)


@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize(("fault", "steps"), [("stalls", [22]), ("jams", [22]), ("stalls", [11, 22]), ("stalls", [3])])
def test_a_delay_in_a_timed_step_counts_once(tmp_path, fault, steps, marks):
    whole, sampled = (
        eager(timed, marks=marks, **{fault: steps}).save(tmp_path, f"{bool(timed)}.jsonl") for timed in (None, SAMPLE)
    )
    assert simulated_ms(sampled, "--steps", "2..") == pytest.approx(24 + 96 * len(steps) / 46, rel=0.01)
    assert simulated_ms(sampled, "--steps", "25..30") == pytest.approx(24, rel=0.01)
    assert simulated_ms(sampled, "--steps", "22..30") == pytest.approx(24 + 12 * (22 in steps), rel=0.01)
    assert {it["kind"]: (it["ranks"], it["gain_ms"]) for it in why(sampled)["causes"]} == causes(whole)
    ours, theirs = show(sampled), show(whole)
    assert ours["sites"] == [pytest.approx(site) for site in theirs["sites"]]
    assert ours["late_ranks"] == [pytest.approx(rank) for rank in theirs["late_ranks"]]
    for rank, like in zip(ours["ranks"], theirs["ranks"], strict=True):
        exposed = [[step["exposed_ms"] for step in it["step_times"]] for it in (rank, like)]
        assert exposed[0] == pytest.approx(exposed[1], rel=0.01)


def test_a_delay_that_lasts_counts_for_as_long_as_it_does(tmp_path):
    trace = eager(SAMPLE, stalls=range(22, 30)).save(tmp_path)
    for steps, step_ms in (("23..30", 120), ("30..37", 24)):
        assert simulated_ms(trace, "--steps", steps) == pytest.approx(step_ms, rel=0.01)
    assert causes(trace)["slow_rank"] == ([1], 96 * 8 / 47)


@pytest.mark.parametrize("fault", ["stalls", "jams"])
def test_a_delay_in_an_untimed_step_is_a_cause_that_blames_nobody(tmp_path, fault):
    trace = eager(SAMPLE, pauses=[15], **{fault: [18, 30]}).save(tmp_path)
    result = why(trace)
    found = {it["kind"]: it for it in result["causes"]}
    assert set(found) == {"untimed_delays", "gc_pauses", "exposed_communication"}
    delays = found["untimed_delays"]
    assert (delays["steps"], delays["ranks"], delays["site"]) == ([18, 30], [], None)
    assert (delays["gain_ms"], result["mended_step_ms"]) == pytest.approx((2 * 96 / 47, 24), rel=0.01)
    assert "--timing on" in delays["advice"]


def test_compare_names_delays_in_untimed_steps(tmp_path):
    base, new = (eager(SAMPLE, stalls=it).save(tmp_path, f"{len(it)}.jsonl") for it in ((), range(4, 48, 4)))
    first = compare(base, new, status=4)["causes"][0]
    assert (first["cause"], first["change_ms"]) == ("untimed_delays", pytest.approx(96 * 11 / 47, rel=0.02))


def test_show_splits_every_step_and_sums_over_all_ops(tmp_path):
    whole, sampled = (show(eager(timed, slow_ms=5).save(tmp_path, f"{bool(timed)}.jsonl")) for timed in (None, SAMPLE))
    for ours, theirs in zip(sampled["ranks"], whole["ranks"], strict=True):
        assert {it["step"] for it in ours["step_times"] if not it.pop("estimated", False)} == SAMPLE
        assert ours["step_times"] == [pytest.approx(step, rel=0.01) for step in theirs["step_times"]]
    assert sampled["sites"] == [pytest.approx(site) for site in whole["sites"]]
    assert sampled["late_ranks"] == [pytest.approx(rank) for rank in whole["late_ranks"]]


def test_compare_sees_no_change_in_the_sampling_and_a_real_one_through_it(tmp_path):
    whole, sampled = (eager(timed).save(tmp_path, f"{bool(timed)}.jsonl") for timed in (None, SAMPLE))
    assert compare(whole, sampled, status=0)["verdict"] == "same"
    slower = [eager(timed, transfer_ms=4).save(tmp_path, f"slow-{bool(timed)}.jsonl") for timed in (None, SAMPLE)]
    expected, found = (compare(*pair, status=4) for pair in zip((whole, sampled), slower, strict=True))
    for result in (expected, found):
        assert [(it["cause"], it["change_ms"]) for it in result["causes"]] == [("transfer", pytest.approx(6))]


def test_no_time_is_invented_in_what_is_written_back(tmp_path):
    run(["commtrace", "merge", eager(SAMPLE).save(tmp_path), "-o", tmp_path / "last.msgpack", "--last", 60])
    timed = {(it["key"][0] - 1) // 3 for it in records(tmp_path / "last.msgpack", "done") if it.get("done_ns")}
    assert timed == {37}


@pytest.mark.parametrize(
    ("options", "step_ms"),
    [([], 12), (["--compute-scale", "0.5"], 7), (["--steps", "12..15"], 12), (["--pace", "none"], 2)],
)
def test_every_launch_computes_as_its_graphs_twin_did(tmp_path, options, step_ms):
    assert simulated_ms(graphs().save(tmp_path), *options) == pytest.approx(step_ms, rel=0.01)


def test_a_twins_events_are_not_compute(tmp_path):
    result = run(
        ["replay", graphs(event_us=4).save(tmp_path), "--backend", "cpu", "--steps", "4..5", "-o", tmp_path / "run"]
    )
    assert "inside a graph" not in result.stderr
    spent = [it["duration_ns"] for it in records(tmp_path / "run", "compute") if it["rank"] == 0]
    assert spent == [4 * MS, 4 * MS, 2 * MS - 4 * US]


def test_a_graph_without_a_twin_says_so(tmp_path):
    assert "inside a graph" in run(["replay", graphs(twins=()).save(tmp_path), "--backend", "cpu"]).stderr


def test_a_rank_that_is_slow_inside_a_graph_is_found(tmp_path):
    trace = graphs(slow_ms=3).save(tmp_path)
    assert causes(trace)["slow_rank"] == ([1], 6)
    steps = [rank["step_times"][12] for rank in show(trace)["ranks"]]
    assert [(it["exposed_ms"], it["graphs_ms"]) for it in steps] == [pytest.approx((ms, 0), abs=0.05) for ms in (8, 2)]
    assert [site["ops"] for site in show(trace)["sites"]] == [48, 48]


def test_a_delay_in_a_twin_counts_once(tmp_path):
    trace = graphs(stalls=[9]).save(tmp_path)
    for steps, step_ms in (("9..10", 60), ("10..17", 12)):
        assert simulated_ms(trace, "--steps", steps) == pytest.approx(step_ms, rel=0.01)
    assert [site["waiting_ms"] for site in show(trace)["sites"]] == pytest.approx([12, 12], rel=0.01)
    assert causes(trace)["pauses"] == ([1], 48 / 23)


def test_a_delay_in_a_graphs_own_launch_is_a_cause(tmp_path):
    assert causes(graphs(stalls=[12]).save(tmp_path))["untimed_delays"] == ([], 48 / 23)


def test_a_twin_that_hangs_is_stuck_at_its_first_open_op(tmp_path):
    program = graphs()
    for rank in program.ranks:
        program.add("graph_launch", rank=rank, graph=0, t_ns=2000 * MS)
        program.add("return", rank=rank, t_ns=2000 * MS)
        program.add("done", rank=rank, key=[1, False, 0], launch=25)
        program.add("end", rank=rank, state="stalled")
    finding = json.loads(run(["commtrace", "check", program.save(tmp_path), "--json"], status=3).stdout)["findings"][0]
    assert (finding["kind"], finding["site"]) == ("unexplained_hang", "model.py:6")
