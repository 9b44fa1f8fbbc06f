"""Past each limit of docs/limits.md, the executables refuse: in words, in little memory, and long before a timeout."""

import gzip
import io
import json
import pickle
import struct
import tarfile
import zlib

import msgpack
import pytest

from programs import Program
from untrusted_input.inputs import MOST_RANKS, capped, profile

MIB = 1 << 20


def refusal(path, verb="check", *options):
    result = capped(verb, path, *options, status=1)
    assert result.stdout == ""
    return result.stderr.splitlines()[-1]


def chunk(rank, records):
    body = struct.pack(">BI", 0xDD, len(records)) + b"".join(map(msgpack.packb, records))
    head = b"\x96\xa5chunk" + struct.pack(">BiBIBI", 0xD2, rank, 0xCE, 0, 0xCE, len(body))
    return head + struct.pack(">BI", 0xCE, zlib.crc32(head + body)) + body


def trace_file(folder, world, records):
    """With the world's records and rank 0's, each as its type, its time and its fields."""
    path = folder / "trace.msgpack"
    path.write_bytes(msgpack.packb(["commtrace", 1]) + chunk(-1, world) + chunk(0, records))
    return path


def shard(folder, records):
    body = b"".join(map(msgpack.packb, records))
    header = b"commtrace shard\n" + struct.pack("<Q", 1)
    segment = b"segment\n" + struct.pack("<3Q2I3Q", 1 << 16, 0, 1, len(body), zlib.crc32(body), 0, 0, 0) + body
    (folder / "0.shard").write_bytes(header.ljust(1 << 16, b"\0") + segment.ljust(1 << 16, b"\0"))
    return folder


def run_of(world_size):
    return [1, None, world_size]


def barrier(seq, *, graph=None):
    return [20, None, [seq, False, 0], 9, 0, 0, 0, False, *[None] * 13, graph]


@pytest.mark.parametrize("form", ["file", "shard", "jsonl"])
def test_too_many_ranks(tmp_path, form):
    (tmp_path / "jsonl").write_text('{"event": "run", "world_size": 4000000000}')
    world = [run_of(4_000_000_000)]
    path = {"file": trace_file(tmp_path, world, []), "shard": shard(tmp_path, world), "jsonl": tmp_path / "jsonl"}[form]
    assert f"claims 4000000000 ranks, and the limit is {MOST_RANKS}" in refusal(path)


@pytest.mark.parametrize("sizes", [[4_000_000_000], [MOST_RANKS] * 500], ids=["one", "many"])
def test_seats_at_huge_communicators(tmp_path, sizes):
    groups = [[2, None, at, [], *[None] * 9, f"{at:x}", [0, size, True]] for at, size in enumerate(sizes)]
    message = refusal(shard(tmp_path, [run_of(MOST_RANKS), *groups]))
    assert f"claims {sum(sizes)} members in all its groups, and the limit is" in message


def test_a_profile_with_many_huge_groups(tmp_path):
    records = [{"Collective name": "allreduce", "Process Group Name": str(at)} for at in range(1000)]
    assert f"claims {1000 * MOST_RANKS} members" in refusal(profile(tmp_path, MOST_RANKS, records))


def test_splits_are_not_made_up_for_a_huge_group(tmp_path):
    path = profile(tmp_path, 20_000, [{"Collective name": "all_to_allv", "In msg nelems": 7}] * 10)
    result = capped("import", path, "-o", tmp_path / "out", status=0)
    assert "splits are not made up for a group of more than 16,384 ranks" in result.stderr


@pytest.mark.parametrize("verb", ["check", "show", "replay", "merge"])
def test_a_large_graph_launched_often(tmp_path, verb):
    records = [barrier(seq, graph=0) for seq in range(20_000)] + [[27, None, 0]] * 250_000
    path = trace_file(tmp_path, [run_of(1), [2, None, 0, [0]]], records)
    options = ["--last", 5, "-o", tmp_path / "out"] if verb == "merge" else []
    assert "claims 5000000000 calls in launches of graphs, and the limit is" in refusal(path, verb, *options)


def test_one_rank_of_a_huge_group_with_many_collectives(tmp_path):
    world = [run_of(300_001), [2, None, 0, list(range(300_001))]]
    path = trace_file(tmp_path, world, [barrier(seq) for seq in range(30_000)])
    assert "claims 9000000000 places in collectives to which no rank comes" in refusal(path)
    assert "too large to check" in capped("merge", path, "-o", tmp_path / "copy", status=0).stderr
    assert (
        capped("export", tmp_path / "copy", "--format", "jsonl", "-o", "-", status=0).stdout.count("barrier") == 30_000
    )


def test_a_line_that_is_too_long(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text('{"event": "group", "pg_id": 0, "ranks": [' + "0," * 17 * MIB + "0]}")
    assert "line 1: it has 35651628 bytes, and the limit is 32 MiB" in refusal(path)


@pytest.mark.parametrize(
    ("content", "found"),
    [
        (b'{"event": "note", "rank": 0, "text": ' + b"[" * MIB, "recursion limit exceeded"),
        (b'{"distributedInfo": ' + b"[" * MIB + b"]" * MIB + b"}", "is not a trace"),
        (pickle.PROTO + b"\x02}X\x07\0\0\0entries" + b"]" * MIB + b"a" * (MIB - 1) + b"s.", "is not a trace"),
    ],
    ids=["jsonl", "json", "pickle"],
)
def test_deep_nesting(tmp_path, content, found):
    (tmp_path / "deep").write_bytes(content)
    assert found in refusal(tmp_path / "deep")


def test_archives_within_archives(tmp_path):
    content = b'{"event": "step", "rank": 0}'
    for _ in range(50):
        content = gzip.compress(content)
    (tmp_path / "deep").write_bytes(content)
    assert "too many archives within archives" in refusal(tmp_path / "deep")


def zstd_bomb(start):
    """`start`, and then 128 GiB of spaces: blocks that each repeat one byte."""
    spaces = struct.pack("<I", (128 << 10) << 3 | 2)[:3] + b" "
    return b"\x28\xb5\x2f\xfd\x00\x58" + struct.pack("<I", len(start) << 3)[:3] + start + spaces * MIB


def in_archive(content):
    archive, member = io.BytesIO(), tarfile.TarInfo("rank_0")
    member.size = len(content)
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


@pytest.mark.parametrize(
    ("start", "pack"),
    [
        (b'{"event": "step", "rank": 0}', bytes),
        (b'{"traceEvents": [', in_archive),
        (b"\x92\xa9commtrace\x01", gzip.compress),
    ],
    ids=["jsonl", "archive", "twice"],
)
def test_a_file_that_unpacks_without_end(tmp_path, start, pack):
    (tmp_path / "bomb").write_bytes(pack(zstd_bomb(start)))
    assert "it unpacks to more than 256 MiB and 1100 times its size" in refusal(tmp_path / "bomb")


def test_json_lines_that_are_cut_off_in_their_packing_say_so(tmp_path):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(b'{"event": "step", "rank": 0}\n')[:-4])
    assert "is cut off or damaged where it is packed" in capped("show", tmp_path / "cut.gz", status=0).stderr


@pytest.mark.parametrize("count", [1 << 28, 1 << 41], ids=["over the cap", "over any machine"])
def test_a_replay_whose_buffers_do_not_fit(tmp_path, count):
    program = Program(2)
    program.everywhere("all_reduce", count)
    assert "--scale-sizes" in refusal(program.save(tmp_path), "replay", "--backend", "cpu")


def test_a_trace_within_the_limits_runs_under_the_same_cap(tmp_path):
    program = Program(8)
    program.everywhere("all_reduce", MIB)
    result = capped("replay", program.save(tmp_path), "--backend", "cpu", "--json", status=0)
    assert json.loads(result.stdout)["ops_replayed"] == 8
