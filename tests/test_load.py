"""The objects that `commtrace.load` gives."""

import copy
import dataclasses
import json
import pickle
from pathlib import Path

import pytest

import commtrace
from commtrace import End, Frame, Key, Op, Wait
from programs import records

ROOT = Path(__file__).parents[1]
FRAMES = [{"file": "/lib/c10d.py", "line": 3, "internal": True}, {"file": "/job/train.py", "line": 9, "function": "f"}]
STACK = (Frame("/lib/c10d.py", 3, "", True), Frame("/job/train.py", 9, "f"))
KEY = Key(1, False, 0)


def loaded(folder, *lines, **group):
    world = {"event": "group", "pg_id": 0, "ranks": [0, 1], **group}
    (folder / "trace.jsonl").write_text("\n".join(map(json.dumps, [world, *({"rank": 1} | it for it in lines)])))
    return commtrace.load(folder / "trace.jsonl").ranks[1]


def op(seq, **fields):
    return {"event": "op", "key": [seq, False, 0], "kind": "all_reduce", **fields}


def test_an_op_has_every_field_of_its_record(tmp_path):
    numbers = {"in_count": 5, "out_count": 6, "root": 0, "peer": 1, "tag": -7, "member": 0, "in_addr": 2**64 - 1}
    numbers |= {"out_addr": 8, "graph": 2, "stream": 3, "thread": 4, "t_ns": 10}
    words = {"kind": "custom", "dtype": "int8", "reduce_op": "max", "name": "fused", "like": "all_to_all"}
    given = numbers | words | {"same_call": True, "in_place": True, "scattered": True}
    splits = {"in_splits": (2, 3), "out_splits": (1, 5)}
    rank = loaded(
        tmp_path,
        {"event": "stack", "id": 1, "frames": FRAMES},
        {"event": "graph_capture", "graph": 2},
        op(1, stack=1, **given, **splits) | {"async": True},
        op(2),
        {"event": "done", "key": KEY, "done_ns": 30, "duration_ns": 50},
        {"event": "done", "key": [2, False, 0], "done_ns": 60, "launch": 1},
        {"event": "end", "state": "died", "signal": 9, "traceback": FRAMES},
    )
    later = {"site": "train.py:9", "stack": STACK, "ready_ns": -20, "done_ns": 30}
    assert rank.ops == [Op(1, KEY, is_async=True, **given, **splits, **later), Op(1, Key(2, False, 0), "all_reduce")]
    assert rank.end == End("died", signal=9, traceback=STACK)


def test_each_wait_gets_its_own_stall(tmp_path):
    wait, waited = {"event": "wait", "key": KEY}, {"event": "waited", "key": KEY}
    rank = loaded(
        tmp_path,
        op(1),
        {"event": "graph_capture", "graph": 1},
        wait | {"graph": 1},
        wait | {"blocks": True, "t_ns": 4},
        {"event": "wait", "key": None},
        waited | {"stalled_ns": 5},
        wait | {"by_future": True, "member": 0},
        wait,
        waited | {"stalled_ns": 0},
    )
    assert rank.waits == [
        Wait(1, KEY, graph=1),
        Wait(1, KEY, blocks=True, t_ns=4, stalled_ns=5),
        Wait(1),
        Wait(1, KEY, member=0, by_future=True, stalled_ns=0),
        Wait(1, KEY),
    ]


@pytest.mark.parametrize(("group", "peer"), [({"comm_id": "ab"}, 0), ({}, None)])
def test_a_direct_message_has_the_peer_that_was_learnt_later(tmp_path, group, peer):
    key = [1, True, 0]
    rank = loaded(tmp_path, op(1, key=key, kind="recv"), {"event": "source", "key": key, "peer": 0}, **group)
    assert [op.peer for op in rank.ops] == [peer]


@pytest.mark.parametrize("name", ["schemas/golden/v2.msgpack", "tests/corpus/traces/nccl/faults.graph_padding.msgpack"])
def test_the_records_are_those_of_the_file_as_it_was(tmp_path, name):
    (path := tmp_path / "trace").write_bytes((ROOT / name).read_bytes())
    expected, trace = records(path), commtrace.load(path)
    path.write_bytes(b"")
    for rank in trace.ranks:
        own = [it for it in expected if it.get("rank") == rank.rank]
        assert rank.events("op") == [it for it in own if it["event"] == "op"]
        assert rank.records == own
        assert rank.records is rank.records


def test_a_trace_is_plain_data():
    trace, same = (commtrace.load(ROOT / "schemas/golden/v1.msgpack") for _ in range(2))
    assert pickle.loads(pickle.dumps(trace)) == copy.deepcopy(trace) == same
    first = trace.ops[0]
    assert first in set(same.ops)
    assert dataclasses.asdict(dataclasses.replace(first, tag=5)) == dataclasses.asdict(first) | {"tag": 5}
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.tag = 5
