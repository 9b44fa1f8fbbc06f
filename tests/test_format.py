"""SPEC.md and the JSON Schema are enough for another program to read and write traces."""

import json
import struct
import zlib
from pathlib import Path

import pytest

from programs import records

msgpack = pytest.importorskip("msgpack")

SCHEMAS = Path(__file__).parents[1] / "schemas"
SCHEMA = json.loads((SCHEMAS / "trace.schema.json").read_text())
GOLDEN = [json.loads(line) for line in (SCHEMAS / "golden/v1.jsonl").read_text().splitlines()]


def test_any_messagepack_library_can_walk_a_trace():
    data = (SCHEMAS / "golden/v1.msgpack").read_bytes()
    unpacker = msgpack.Unpacker()
    unpacker.feed(data)
    signature, *chunks, index, end = unpacker
    assert (signature, index[0], end[0]) == (["commtrace", 1], "index", "end")
    assert data[end[1] :].startswith(b"\x96\xa5index")

    types = {record["x-number"]: record for record in SCHEMA["oneOf"]}
    found = []
    for (_, rank, _, length, crc, body), (_, _, offset, _) in zip(chunks, index[5], strict=True):
        assert zlib.crc32(data[offset : offset + 22] + data[offset + 27 : offset + 27 + length]) == crc
        time = 0
        for number, dt, *values in body:
            time += dt or 0
            fields = dict(zip(types[number]["x-fields"], values, strict=False))
            event = types[number]["properties"]["event"]["const"]
            found.append((event, rank, None if dt is None else time, fields.get("key"), fields.get("in_count")))
    assert found == [
        (it["event"], it.get("rank", -1), it.get("t_ns"), it.get("key"), it.get("in_count")) for it in GOLDEN
    ]


def test_a_trace_written_from_the_spec_opens(tmp_path):
    def chunk(rank, body):
        body = struct.pack(">BI", 0xDD, len(body)) + b"".join(map(msgpack.packb, body))
        head = b"\x96\xa5chunk" + struct.pack(">BiBIBI", 0xD2, rank, 0xCE, 0, 0xCE, len(body))
        return head + struct.pack(">BI", 0xCE, zlib.crc32(head + body)) + body

    world = chunk(-1, [[1, None, 1], [2, None, 0, [0]]])
    rank = chunk(0, [[20, 500, [1, False, 0], 1, 4, 64, 64, True], [21, -20, [1, False, 0]], [48, None, 1]])
    (trace := tmp_path / "trace.msgpack").write_bytes(msgpack.packb(["commtrace", 1]) + world + rank)
    op, wait, end = records(trace)[2:]
    assert (op["kind"], op["dtype"], op["in_count"], op["async"]) == ("all_reduce", "bfloat16", 64, True)
    assert (op["t_ns"], wait["t_ns"], end["state"]) == (500, 480, "finished")


def test_the_schema_takes_real_lines_and_refuses_wrong_ones():
    validator = pytest.importorskip("jsonschema").Draft202012Validator(SCHEMA)
    for line in GOLDEN + [
        json.loads(line) for line in (SCHEMAS / "SPEC.md").read_text().splitlines() if line.startswith('{"')
    ]:
        validator.validate(line)
    op = next(line for line in GOLDEN if line["event"] == "op")
    for wrong in ({"kind": "allreduce"}, {"key": [1, 0, 0]}, {"rank": -1}, {"event": "group"}):
        assert not validator.is_valid(op | wrong)
