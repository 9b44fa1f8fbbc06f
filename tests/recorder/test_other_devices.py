"""Jobs on a type of device of which the recorder knows nothing."""

import commtrace
from diagnoses import forked, verdicts
from programs import replay
from support import run


def record(folder, *options, job=()):
    trace = folder / "trace.msgpack"
    result = run(["commtrace", "record", "-o", trace, *options, "--", *forked("other_device.py", *job, ranks=2)])
    assert "aoti_torch" not in result.stderr, "torch was asked something that it could not answer"
    return trace


def test_ops_and_waits_are_recorded_with_the_hosts_times(tmp_path, hook):
    path = record(tmp_path, "--hook", hook)
    trace = commtrace.load(path)
    for rank, p2p in zip(trace.ranks, ("send", "recv"), strict=True):
        assert rank.events("process")[0]["hook"] == hook
        (device,) = rank.events("device")
        assert (device["kind"], device["index"], device.get("tracks_completion", False)) == ("toy", 0, False)
        ops = [(trace.groups[op.key.pg_id].backend, op.kind, op.dtype, op.in_count + op.out_count) for op in rank.ops]
        each_round = [
            ("toyccl", "all_reduce", "bfloat16", 12),
            ("toyccl", "broadcast", "float32", 6),
            ("toyccl", p2p, "float32", 4),
            ("gloo", "all_reduce", "float32", 4),
        ]
        assert ops == each_round * 2
        assert [wait.key for wait in rank.waits] == [op.key for op in rank.ops]
        assert all(call.t_ns and call.site.startswith("other_device.py") for call in rank.ops + rank.waits)
        assert rank.events("done") == []
        notes = " ".join(note["text"] for note in rank.events("note"))
        assert "the device is toy, so times are the host's" in notes
        assert "InPython is a ProcessGroup written in Python" in notes
    assert [found for found in verdicts(path) if found[1] == "error"] == []
    assert replay(path, "cpu", "--verify")["status"] == "completed"


def test_ranks_that_disagree_there_are_found(tmp_path):
    assert "size_mismatch" in [kind for kind, _, _ in verdicts(record(tmp_path, job=["differ"]))]
