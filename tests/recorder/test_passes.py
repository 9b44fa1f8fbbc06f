"""Steps of a known kind, and waits for work."""

import pytest

import commtrace
from diagnoses import forked
from support import run

PASSES = [("prefill", "none", 256), *[("decode", "full", 1)] * 5] * 3


@pytest.mark.parametrize("way", ["queue", "polls"])
def test_passes_have_their_kinds_and_a_wait_takes_few_records(tmp_path, way):
    trace, redacted = tmp_path / "trace.msgpack", tmp_path / "redacted.msgpack"
    run(["commtrace", "record", "-o", trace, "--", *forked("small_server.py", way, "finishes", ranks=2)])
    run(["commtrace", "export", trace, "--format", "msgpack", "--redact", "-o", redacted])
    for rank in commtrace.load(trace).ranks + commtrace.load(redacted).ranks:
        steps = rank.events("step")
        assert [(it["phase"], it["graph_mode"], it["tokens"]) for it in steps] == PASSES
        assert {it["source"] for it in steps} == {"framework"}
        assert (rank.events("thread")[-1]["idles_on"], rank.end.idle_ns) == ("the message queue", None)
        spans = [it for it in rank.events("host_span") if it["kind"] == "idle"]
        assert len(spans) == 3 if way == "queue" else len(spans) <= 3 * 5
        # Ranks do not begin to wait at the same moment.
        assert sum(it["duration_ns"] for it in spans) > 0.6e9
        assert not any(0 <= step["t_ns"] - it["start_ns"] < it["duration_ns"] for it in spans for step in steps)


@pytest.mark.parametrize("bad", [{"phase": "verify"}, {"graph_mode": "unknown"}, {"tokens": -1}, {"tokens": 1.5}])
def test_a_bad_argument_is_refused_also_without_a_recording(bad):
    commtrace.step(phase="decode", graph_mode="full", tokens=8)
    with commtrace.idle(), pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        commtrace.step(**bad)
