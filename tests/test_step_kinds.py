"""Steps of different kinds and the idle time between them, on written traces whose every time is known."""

import json
import random
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from diagnoses import check
from programs import Program, records, show, why
from runs import MS, Pass, compare, prefill, server_run
from support import run

DECODE, PREFILL = {"phase": "decode", "graph_mode": "full"}, {"phase": "prefill", "graph_mode": "none"}


def requests(count, decodes, *, idle_ms=500, first=None, decode=None):
    """A prefill takes 110 ms, and a decode 10."""
    return [replace(first or prefill(1000), idle_ms=idle_ms), *[decode or Pass()] * decodes] * count


def means(report, field="step_kinds"):
    return {it["phase"]: round(it["mean_step_ms"], 2) for it in report[field]}


def causes(trace):
    found = [it for it in why(trace)["causes"] if it["kind"] != "exposed_communication"]
    return [(it["kind"], it["ranks"], it["steps"] if it["kind"] == "pauses" else None) for it in found]


def versus(folder, base, new, status=0, **options):
    paths = [server_run(it, seed=seed, **options).save(folder, f"{seed}.jsonl") for seed, it in enumerate([base, new])]
    return compare(*paths, status=status)


@pytest.mark.parametrize("poll_ms", [None, 50])
class TestOneRun:
    def test_show_gives_each_kinds_time_without_idle_time(self, tmp_path, poll_ms):
        trace = server_run(requests(4, 9), poll_ms=poll_ms).save(tmp_path)
        summary = show(trace)
        kinds = [(it["phase"], it["graph_mode"], it["steps"], it["tokens"]) for it in summary["step_kinds"]]
        assert kinds == [("prefill", "none", 4, 1000), ("decode", "full", 36, 8)]
        assert (means(summary), summary["mean_step_ms"]) == ({"prefill": 110, "decode": 10}, pytest.approx(20))
        assert [it["site"] for it in summary["sites"]] == ["model.py:7"]
        rank = summary["ranks"][1]
        assert (rank["idles_on"], rank["idle_s"], rank["idle_at_end_s"]) == ("the message queue", 2, None)
        assert rank["ops"].get("broadcast") == (poll_ms and 40)
        step = rank["step_times"][10]
        assert [step[it] for it in ("phase", "idle_ms", "compute_ms", "exposed_ms")] == ["prefill", 500, 109, 1]
        assert means(show(trace, "--steps", "1..10")) == {"decode": 10}
        text = run(["commtrace", "show", trace, "--by-step"]).stdout
        assert all(words in text for words in ("decode (full graph)", "the message queue", "idle before"))

    def test_a_prefill_is_no_pause_and_idling_no_cause(self, tmp_path, poll_ms):
        passes = [*requests(4, 9), *requests(1, 9, idle_ms=20_000, first=prefill(7000))]
        trace = server_run(passes, poll_ms=poll_ms, noise=0.01).save(tmp_path)
        report = why(trace)
        assert (causes(trace), report["steps"], report["notes"]) == ([], [1, 50], [])
        assert report["simulated_step_ms"] == pytest.approx(report["mean_step_ms"], rel=0.001)

    def test_a_slow_decode_is_a_pause_though_prefills_take_longer(self, tmp_path, poll_ms):
        passes = requests(10, 2)
        passes[16] = Pass(late_ms={1: 60})
        assert causes(server_run(passes, poll_ms=poll_ms).save(tmp_path)) == [("pauses", [1], [16])]

    def test_a_slow_rank_is_found(self, tmp_path, poll_ms):
        passes = [replace(it, late_ms={2: it.compute_ms / 2}) for it in requests(4, 9)]
        trace = server_run(passes, ranks=4, poll_ms=poll_ms).save(tmp_path)
        assert causes(trace) == [("slow_rank", [2], None)]
        assert why(trace)["mended_step_ms"] == pytest.approx((3 * 110 + 36 * 10) / 39, rel=0.001)


def test_the_only_rank_with_a_request_is_not_slow(tmp_path):
    trace = server_run([replace(it, dummies=(1, 2)) for it in requests(4, 9)], ranks=3).save(tmp_path)
    assert (causes(trace), means(show(trace))) == ([], {"prefill": 110, "decode": 10})
    assert "straggler" not in run(["commtrace", "check", trace]).stdout


def test_a_wait_for_a_peer_that_gets_its_request_later_is_idle_time(tmp_path):
    trace = server_run([Pass(idle_ms=50, late_wake_ms={1: 4})] * 20).save(tmp_path)
    assert (means(show(trace)), causes(trace)) == ({"decode": 10}, [])
    assert why(trace)["simulated_step_ms"] == pytest.approx(10)


def test_a_host_that_waits_while_its_device_works_is_not_idle(tmp_path):
    """It launches each pass of 10 ms in 1 ms and 15 ms early, but for the sixth, which comes 100 ms late."""
    program, free = Program(1, backend="nccl"), 1000 * MS
    program.add("device", rank=0, kind="cuda", tracks_completion=True)
    launches = [1000, 1001, 1005, 1015, 1025, 1150, 1151, 1155]
    for launched, following in zip(launches, [*launches[1:], 1200], strict=True):
        at, free = launched * MS, max(free, launched * MS) + 10 * MS
        key = program.op(0, "all_reduce", 8, t_ns=at)
        program.add("return", rank=0, t_ns=at)
        program.add("done", rank=0, key=key, done_ns=free, duration_ns=MS, queued_ns=0)
        program.add("step", rank=0, t_ns=at + MS, phase="decode")
        program.add("host_span", rank=0, kind="idle", start_ns=at + MS, duration_ns=following * MS - at - MS)
    steps = show(program.save(tmp_path))["ranks"][0]["step_times"][1:]
    assert [(it["step_ms"], it["idle_ms"]) for it in steps] == [(10, 0)] * 4 + [(10, 100)] + [(10, 0)] * 2


class TestCompare:
    def test_another_mix_and_other_idle_time_are_the_same(self, tmp_path):
        found = versus(tmp_path, requests(6, 30), requests(20, 3, idle_ms=2000), noise=0.01, poll_ms=250)
        assert found["new"][0]["mean_step_ms"] > 2 * found["base"][0]["mean_step_ms"]
        assert (found["verdict"], found["causes"], found["new"][0]["slow_steps"]) == ("same", [], [])
        assert {op["edit"] for op in found["ops"]} == {"unchanged"}

    def test_a_slower_decode_is_a_regression_though_the_mean_step_fell(self, tmp_path):
        new = requests(6, 30, first=prefill(1000, 0.05), decode=Pass(compute_ms=11))
        found = versus(tmp_path, requests(20, 3), new, status=4, noise=0.005)
        assert found["new"][0]["mean_step_ms"] < found["base"][0]["mean_step_ms"] / 2
        times = [(it["step_kind"], it["verdict"]) for it in found["measures"] if it["quantity"] == "step_time"]
        assert times == [(DECODE, "regression"), (None, "improvement"), (PREFILL, "improvement")]
        assert (found["step_change"], found["explained_kind"]) == (pytest.approx(0.2, abs=0.005), DECODE)
        assert [(it["cause"], round(it["change_ms"], 1)) for it in found["causes"]] == [("compute", 2)]

    @pytest.mark.parametrize(("ms_a_token", "verdict", "status"), [(0.1, "same", 0), (0.12, "regression", 4)])
    def test_prompts_of_other_lengths_are_compared_by_their_tokens(self, tmp_path, ms_a_token, verdict, status):
        dice = random.Random(1)

        def prompts(most, ms_a_token):
            firsts = [prefill(dice.randint(500, most), ms_a_token) for _ in range(25)]
            return [it for first in firsts for it in requests(1, 4, first=first)]

        found = versus(tmp_path, prompts(8000, 0.1), prompts(2000, ms_a_token), status, noise=0.01)
        assert (found["verdict"], found["explained_kind"] == PREFILL or verdict == "same") == (verdict, True)

    def test_larger_batches_are_no_regression(self, tmp_path):
        small, large = Pass(tokens=4), Pass(tokens=64, compute_ms=19)
        found = versus(tmp_path, [small] * 50 + [large] * 10, [small] * 10 + [large] * 50 + [Pass(tokens=500)] * 3)
        assert (found["verdict"], found["unlike_steps"]) == ("same", 3)

    def test_a_decode_that_has_lost_its_graph_is_compared_all_the_same(self, tmp_path):
        new = requests(6, 9, decode=Pass(graph_mode="none", compute_ms=19))
        found = versus(tmp_path, requests(6, 9), new, status=4)
        assert (found["step_change"], found["explained_kind"]["phase"]) == (pytest.approx(1), "decode")

    def test_runs_without_like_steps_are_inconclusive(self, tmp_path):
        found = versus(tmp_path, [Pass()] * 20, [prefill(1000)] * 20)
        assert (found["verdict"], found["step_change"]) == ("inconclusive", None)

    def test_the_feeds_have_each_kind(self, tmp_path):
        base = server_run(requests(6, 9)).save(tmp_path, "base.jsonl")
        new = server_run(requests(9, 2)).save(tmp_path, "new.jsonl")

        def feed(name):
            return run(["commtrace", "compare", base, new, "--feed-name", "llm", f"--{name}", "-"]).stdout

        gauges = {it.name: it.samples for it in text_string_to_metric_families(feed("prometheus"))}
        for name in ("commtrace_step_seconds", "commtrace_mean_step_seconds"):
            assert {it.labels["phase"]: it.value for it in gauges[name]} == {"prefill": 0.11, "decode": 0.01}
        latencies = {
            name: it["latency"]["value"] for name, it in json.loads(feed("bencher")).items() if "latency" in it
        }
        assert latencies == {"llm/prefill (no graph)": 110 * MS, "llm/decode (full graph)": 10 * MS}
        steps = {it["name"]: it["value"] for it in json.loads(feed("github-benchmark")) if "step" in it["name"]}
        assert steps == {"llm: step time of prefill (no graph)": 110, "llm: step time of decode (full graph)": 10}
        assert "step time of decode (full graph)" in feed("junit")


@pytest.mark.parametrize("command", [["merge", "--last", 25], ["export", "--format", "msgpack", "--redact"]])
def test_a_copy_keeps_kinds_and_idle_time(tmp_path, command):
    trace, copy = server_run(requests(8, 9)).save(tmp_path), tmp_path / "copy.msgpack"
    run(["commtrace", command[0], trace, *command[1:], "-o", copy])
    summary = show(copy)
    assert (means(summary), summary["ranks"][0]["idles_on"]) == ({"prefill": 110, "decode": 10}, "the message queue")
    assert (summary["steps"] < 40) == (command[0] == "merge")
    assert {it["tokens"] for it in records(copy, "step") if "phase" in it} == {1000, 8}


@pytest.mark.parametrize("is_stuck", [False, True])
def test_hosts_that_all_wait_for_work_hang_if_one_has_an_op_stuck_on_its_device(tmp_path, is_stuck):
    program, end_ns = server_run(requests(3, 4)), 400_000 * MS
    program.lines.insert(0, {"event": "run", "world_size": 2, "origin": "recorded"})
    program.lines[1]["timeout_ns"] = 60_000 * MS
    if is_stuck:
        program.wait(
            0, program.op(0, "all_reduce", 8, is_async=True, t_ns=4000 * MS, site="model.py:7"), t_ns=4000 * MS
        )
        program.add("return", rank=0, t_ns=4000 * MS)
    for rank in program.ranks:
        state = "stalled" if is_stuck and rank == 0 else "running"
        program.add("end", rank=rank, t_ns=end_ns, state=state, heartbeat_ns=end_ns, idle_ns=end_ns - 4001 * MS)
    (finding,) = check(program.save(tmp_path))["findings"]
    assert (finding["kind"], finding["culprits"]) == (("missing_op", [1]) if is_stuck else ("interrupted", []))
    assert ("Rank 1 waits for work on the message queue" in finding["message"]) == is_stuck


def test_perfetto_has_the_kinds_and_the_waits(tmp_path):
    trace, exported = server_run(requests(2, 2)).save(tmp_path), tmp_path / "trace.pftrace"
    run(["commtrace", "export", trace, "--format", "perfetto", "-o", exported])
    assert all(name in exported.read_bytes() for name in (b"step 3: prefill (no graph)", b"waits for work"))
