"""`check` vouches for a job only if the trace has all that it was meant to have."""

import json
import struct
import tarfile
import zlib

import msgpack
import pytest

from diagnoses import check, exit_code
from importing.written import dumps, hang, profile, save
from programs import Program
from support import run


def healthy(ops=3):
    program = Program(4)
    for count in range(ops):
        program.everywhere("all_reduce", 1 + count)
    return program


def profiles(folder, ranks):
    folder.mkdir()
    for rank in ranks:
        profile(folder / f"rank{rank}.json", rank, 4, range(1, 9))
    return folder


def shards(folder):
    """Two ranks that finish after an all-reduce. Each record is its type, its time and its fields."""
    records = [[1, None, 2], [2, None, 0, [0, 1]], [20, None, [1, False, 0], 1, 1, 4, 4, False], [48, None, 1]]
    body = b"".join(map(msgpack.packb, records))
    segment = b"segment\n" + struct.pack("<3Q2I3Q", 1 << 16, 0, 1, len(body), zlib.crc32(body), 0, 0, 0) + body
    folder.mkdir()
    for rank in (0, 1):
        header = b"commtrace shard\n" + struct.pack("<2Q", 1, rank)
        (folder / f"{rank}.shard").write_bytes(header.ljust(1 << 16, b"\0") + segment.ljust(1 << 16, b"\0"))
    return folder


def copies(source, folder):
    """The source, what `import` makes of it, and that redacted."""
    run(["commtrace", "import", source, "-o", folder / "copy"])
    run(["commtrace", "merge", folder / "copy", "--redact", "-o", folder / "redacted"])
    return source, folder / "copy", folder / "redacted"


def assert_inconclusive(source, folder, words):
    text = " ".join(run(["commtrace", "check", source], status=1).stdout.split())
    assert words in text.partition("missing: ")[2]
    assert text.endswith("no verdict, since evidence is missing.")
    assert "no findings" not in text
    assert words in " ".join(check(source)["missing"])
    assert "evidence is missing" in run(["commtrace", "check", source, "--hosts"], status=1).stderr
    assert [exit_code(check(copy)) for copy in copies(source, folder)] == [1, 1, 1]


def assert_sound(source, folder):
    assert [exit_code(check(copy)) for copy in copies(source, folder)] == [0, 0, 0]


def test_no_ops(tmp_path):
    assert_inconclusive(Program(4, init="eager").save(tmp_path), tmp_path, "no ops")


@pytest.mark.parametrize("reason", ["its recording stopped: No space left on device", "its shard is stale", None])
def test_a_rank_whose_end_is_unknown(tmp_path, reason):
    program = healthy()
    program.add("end", rank=2, state="unknown", reason=reason)
    assert_inconclusive(program.save(tmp_path), tmp_path, "rank 2: how it ended is unknown")


def test_calls_that_the_recorder_could_not_read(tmp_path):
    program = healthy()
    program.add("note", rank=1, text="calls of c10d::send are missing: their arguments were not understood")
    assert_inconclusive(program.save(tmp_path), tmp_path, "rank 1: calls of c10d::send are missing")


def test_ops_on_a_group_that_is_not_defined(tmp_path):
    program = healthy()
    program.everywhere("all_reduce", 4, group=7)
    assert_inconclusive(program.save(tmp_path), tmp_path, "the members of 1 group")


@pytest.mark.parametrize("harm", ["zeroed", "cut"])
def test_a_trace_file_of_which_a_quarter_is_unreadable(tmp_path, harm):
    path = tmp_path / "trace.msgpack"
    run(["commtrace", "merge", healthy(500).save(tmp_path), "-o", path])
    assert exit_code(check(path)) == 0
    content, quarter = path.read_bytes(), path.stat().st_size // 4
    zeroed = content[:quarter] + bytes(quarter) + content[2 * quarter :]
    path.write_bytes(zeroed if harm == "zeroed" else content[: 3 * quarter])
    assert_inconclusive(path, tmp_path, "rank")


@pytest.mark.parametrize("content", [None, b"", b"commtrace shard\n" + bytes(1000)], ids=["gone", "empty", "zeroed"])
def test_a_shard_that_is_missing_or_unreadable(tmp_path, content):
    folder = shards(tmp_path / "shards")
    assert exit_code(check(folder)) == 0
    (folder / "1.shard").unlink()
    if content is not None:
        (folder / "1.shard").write_bytes(content)
    assert_inconclusive(folder, tmp_path, "rank 1: how it ended is unknown")


def test_a_missing_dump(tmp_path):
    ranks = dumps()
    for dump in ranks:
        dump.collective()
    assert_inconclusive(save(tmp_path / "dumps", ranks[:3]), tmp_path, "rank 3: how it ended is unknown")


@pytest.mark.parametrize("ranks", [[2], [0, 3]])
def test_ranks_that_nobody_profiled_are_not_missing(tmp_path, ranks):
    folder = profiles(tmp_path / "profiles", ranks)
    (folder / "train_1.log").write_text("no profile")
    assert_sound(folder, tmp_path)


def test_a_profile_that_is_unreadable(tmp_path):
    folder = profiles(tmp_path / "profiles", range(4))
    (folder / "rank3.json").write_bytes(bytes(100))
    assert_inconclusive(folder, tmp_path, "rank3.json")


def test_an_archive_of_profiles_that_is_unreadable(tmp_path):
    (tmp_path / "nodes").mkdir()
    with tarfile.open(tmp_path / "nodes" / "node0.tar", "w") as archive:
        archive.add(profiles(tmp_path / "profiles", [0, 1]), "profiles")
    (tmp_path / "nodes" / "node1.tar").write_bytes(b"")
    assert_inconclusive(tmp_path / "nodes", tmp_path, "node1.tar")


def test_a_profile_with_a_malformed_op(tmp_path):
    path = profile(tmp_path / "rank0.json", 0, 1, range(1, 9))
    content = json.loads(path.read_text())
    content["traceEvents"].append({"ph": "X", "name": "c10d::allreduce_", "args": 7, "ts": []})
    path.write_text(json.dumps(content))
    assert_inconclusive(path, tmp_path, "1 malformed event")


def test_what_was_left_out_on_purpose_is_not_missing(tmp_path):
    program = healthy(500)
    for rank in program.ranks:
        program.add("end", rank=rank, state="unknown", reason="recording was limited to steps 0..9")
    run(["commtrace", "merge", program.save(tmp_path), "--last", 20, "-o", tmp_path / "last"])
    assert check(tmp_path / "last")["ops_before"] > 0
    assert_sound(tmp_path / "last", tmp_path)


def test_an_error_comes_before_what_is_missing(tmp_path):
    diagnosis = check(save(tmp_path, hang()[1:]))
    assert (exit_code(diagnosis), diagnosis["findings"][0]["culprits"]) == (3, [2])
    assert diagnosis["missing"] == ["rank 0: how it ended is unknown: its file is missing"]
