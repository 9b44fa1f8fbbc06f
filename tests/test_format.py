"""SPEC.md and the JSON Schema are enough for another program to read and write traces."""

import json
import struct
import zlib
from pathlib import Path

import msgpack
import pytest

import spec_reader
from programs import records
from support import run

SCHEMAS = Path(__file__).parents[1] / "schemas"
SCHEMA = json.loads((SCHEMAS / "trace.schema.json").read_text())
GOLDEN = [json.loads(line) for line in (SCHEMAS / "golden/v2.jsonl").read_text().splitlines()]
CORPUS = Path(__file__).parent / "corpus/traces"


def facts(line):
    """What the two forms write alike: all but enums, nested structures and defaults."""
    same = {name: value for name, value in line.items() if isinstance(value, int) or name.endswith(("key", "splits"))}
    frames = [frame["file"] if isinstance(frame, dict) else frame[0] for frame in line.get("frames", [])]
    numbered = ("kind", "dtype", "reduce_op", "like", "source", "state", "origin", "init")
    return line["event"], frames, {name: value for name, value in same.items() if value and name not in numbered}


@pytest.mark.parametrize("name", ["v1", "v2"])
def test_any_messagepack_library_can_walk_a_trace(name):
    data = (SCHEMAS / f"golden/{name}.msgpack").read_bytes()
    unpacker = msgpack.Unpacker()
    unpacker.feed(data)
    signature, *values, index, end = unpacker
    assert (signature, index[0], end[0]) == (["commtrace", int(name[1])], "index", "end")
    assert data[end[1] :].startswith(b"\x96\xa5index")
    for (_, _, _, length, crc, _), offset in zip(values, sorted(row[2] for row in index[5]), strict=True):
        assert zlib.crc32(data[offset : offset + 22] + data[offset + 27 : offset + 27 + length]) == crc
    lines = map(json.loads, (SCHEMAS / f"golden/{name}.jsonl").read_text().splitlines())
    assert list(map(facts, spec_reader.read(data))) == list(map(facts, lines))


@pytest.mark.parametrize("name", ["nccl/workloads.fsdp", "nccl/workloads.experts", "nccl/workloads.pipeline"])
def test_a_reader_written_from_the_spec_reads_real_jobs(name, tmp_path):
    stored, converted = CORPUS / f"{name}.msgpack", tmp_path / "trace.msgpack"
    run(["commtrace", "export", stored, "--format", "msgpack", "-o", converted])
    assert spec_reader.read(converted.read_bytes()) == spec_reader.read(stored.read_bytes())
    assert 4 * converted.stat().st_size < stored.stat().st_size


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
