"""A server's replay keeps its kinds of step, and spends no time on its waits for work."""

import pytest

from programs import records, replay
from runs import Pass, prefill, server_run

DAY_MS = 86_400_000


def server(folder, poll_ms=DAY_MS / 5):
    return server_run([prefill(1000, idle_ms=DAY_MS), Pass(), Pass(tokens=7)] * 3, poll_ms=poll_ms).save(folder)


@pytest.mark.parametrize("poll_ms", [None, DAY_MS / 5])
def test_idle_time_is_left_out_on_both_sides(tmp_path, poll_ms):
    report = replay(server(tmp_path, poll_ms), "sim", "--steps", "1..")
    for field in ("step_kinds", "recorded_step_kinds"):
        assert {it["phase"]: round(it["mean_step_ms"], 2) for it in report[field]} == {"prefill": 110, "decode": 10}
    assert (report["ops_replayed"], report["wall_s"]) == (2 * 8, pytest.approx(0.28))


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_its_trace_has_the_kinds_in_each_round(tmp_path, backend):
    saved = tmp_path / "replay.msgpack"
    replay(server(tmp_path), backend, "--steps", "2..5", "--repeat", 2, "-o", saved)
    marks = [(it["phase"], it["tokens"]) for it in records(saved, "step") if it["rank"] == 1]
    assert marks[1:] == [("decode", 7), ("prefill", 1000), ("decode", 8)] * 2


def test_a_rescaled_job_keeps_them(tmp_path):
    report = replay(server(tmp_path, None), "sim", "--ranks", 4)
    assert [(it["phase"], it["steps"]) for it in report["step_kinds"]] == [("prefill", 3), ("decode", 6)]
    assert report["wall_s"] < 1
