"""Files as they really come: packed, misnamed, cut off and among others."""

import gzip
import pickle
import shutil
import struct
import subprocess
import tarfile

import pytest

from diagnoses import check, verdicts
from importing.reading import imported, refusal, show
from importing.written import dumps, hang, profile, save
from support import environment, run

BLAME = [("rank_stalled", "error", [2])]


def zstd(content):
    """A Zstandard frame of one block, which is stored as it is."""
    return (
        b"\x28\xb5\x2f\xfd\xa0"
        + struct.pack("<I", len(content))
        + struct.pack("<I", len(content) << 3 | 1)[:3]
        + content
    )


@pytest.mark.parametrize(
    "name",
    [
        "{}",
        "nccl_trace_rank_{}",
        "job421{}",
        "run7_{}.json",
        "host{0}_rank{0}_pid99{0}1",
        "{}/dump",
        "{}.v2.pkl",
        "00{}",
    ],
)
def test_the_rank_is_found_in_any_name(tmp_path, name):
    assert verdicts(save(tmp_path, hang(), name)) == BLAME


def test_names_that_give_no_rank_need_a_prefix(tmp_path):
    save(tmp_path, hang(), "{0}0.{0}7")
    assert "--prefix" in refusal(tmp_path)
    assert "no file's name has" in refusal(tmp_path, "--prefix", "trace_")


def test_a_dump_under_another_ranks_name_is_pointed_out(tmp_path):
    ranks = dumps(2)
    ranks[0].collective()
    ranks[1].messages(("recv", 0, 8))
    ranks[0].rank, ranks[1].rank = 1, 0
    assert "trace_0 was written by rank 1" in refusal(save(tmp_path / "run1", ranks))


def test_two_runs_in_a_folder_need_a_choice(tmp_path):
    save(tmp_path, hang(culprit=1), "first_{}")
    save(tmp_path, hang(culprit=2), "second_{}")
    assert all(words in refusal(tmp_path) for words in ("2 worlds", "--world", "first_0", "second_0"))
    assert verdicts(tmp_path, "--world", 2) == verdicts(tmp_path, "--prefix", "second_") == BLAME
    assert "no single world" in refusal(tmp_path, "--world", 3)


@pytest.mark.parametrize("pack", [gzip.compress, zstd])
def test_compressed_files_and_archives_are_told_by_content(tmp_path, pack):
    folder = save(tmp_path / "dumps", hang())
    for name in ("trace_0", "trace_2"):
        (folder / name).write_bytes(pack((folder / name).read_bytes()))
    assert verdicts(folder) == BLAME
    with tarfile.open(tmp_path / "archive", "w") as archive:
        archive.add(folder, "node0")
    assert verdicts(tmp_path / "archive") == BLAME
    (tmp_path / "packed").write_bytes(pack((tmp_path / "archive").read_bytes()))
    assert verdicts(tmp_path / "packed") == BLAME


def test_several_sources_make_one_trace(tmp_path):
    folders = save(tmp_path / "a", hang()[:2]), save(tmp_path / "b", hang()[2:3], "other{}.json")
    trace = imported(tmp_path, *folders, save(tmp_path / "c", hang()[3:]) / "trace_3")
    assert [len(rank.ops) for rank in trace.ranks] == [4, 4, 3, 4]
    assert verdicts(tmp_path / "imported.msgpack") == BLAME


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_an_editor_saves_it(tmp_path, encoding):
    for path in save(tmp_path, hang(), "trace_{}.json").iterdir():
        path.write_bytes(("\n\n" + path.read_text() + "\n").replace("\n", "\r\n\r\n").encode(encoding))
    assert verdicts(tmp_path) == BLAME


def test_other_files_are_left_out_with_a_warning(tmp_path):
    save(tmp_path, hang())
    others = {
        "log_1.txt": b"rank 1",
        "config_2.json": b'{"entries": [1]}',
        "empty_3": b"",
        "model_0": pickle.dumps([1]),
    }
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    warnings = run(["commtrace", "check", tmp_path], status=3).stderr
    assert [name for name in others if name not in warnings] == []
    assert verdicts(tmp_path) == BLAME
    for rank in range(4):
        (tmp_path / f"trace_{rank}").unlink()
    assert all(words in refusal(tmp_path) for words in ("is not a trace", "log_1.txt", "an empty file"))


@pytest.mark.parametrize("name", ["trace_{}", "trace_{}.json"])
def test_a_dump_that_is_cut_off_anywhere_gets_its_rank_no_blame(tmp_path, name):
    path = save(tmp_path, hang(), name) / name.format(1)
    whole, kept = path.read_bytes(), set()
    for length in range(0, len(whole) - 1, len(whole) // 25):
        path.write_bytes(whole[:length])
        diagnosis = check(tmp_path)
        assert {rank for finding in diagnosis["findings"] for rank in finding["culprits"]} == {2}, length
        assert diagnosis["unknown_ranks"] == [1]
        kept.add(diagnosis["ops"] - 11)
    assert kept >= {0, 1, 2, 3}


def test_a_compressed_profile_that_is_cut_off_is_read_as_far_as_it_goes(tmp_path):
    path = profile(tmp_path / "trace", 0, 1, range(1, 2000))
    packed = gzip.compress(path.read_bytes())
    path.write_bytes(packed[: len(packed) // 2])
    (rank,) = show(path)["ranks"]
    assert 500 < rank["ops"]["all_reduce"] < 1500
    assert "cut off" in rank["end"]["reason"]


def test_a_pickle_runs_nothing(tmp_path):
    class Call:
        def __reduce__(self):
            return shutil.rmtree, (str(tmp_path / "kept"),)

    (tmp_path / "kept").mkdir()
    for protocol in (2, 5):
        (tmp_path / "trace_0").write_bytes(pickle.dumps(hang()[0].content() | {"extra": Call()}, protocol))
        assert "nothing in it was run" in refusal(tmp_path / "trace_0")
    assert (tmp_path / "kept").is_dir()


def test_a_pickle_that_holds_itself_is_read(tmp_path):
    content = hang()[0].content()
    content["entries"][0]["self"] = content
    (tmp_path / "trace_0").write_bytes(pickle.dumps(content, 4))
    assert show(tmp_path / "trace_0")["ranks"][0]["ops"] == {"all_reduce": 4}


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_long_pickle_keeps_each_entrys_numbers_and_stack(tmp_path, protocol):
    (dump,) = dumps(1)
    counts = [2 ** (at % 63) + at % 3 - 1 for at in range(2500)]
    for count in counts:
        dump.collective(count=count)
    content, frames = dump.content(), [{"name": "f", "filename": "job.py", "line": line} for line in range(1, 8)]
    for at, entry in enumerate(content["entries"]):
        entry["frames"] = frames[at % 7 :]
    (tmp_path / "trace_0").write_bytes(pickle.dumps(content, protocol))
    ops = imported(tmp_path, tmp_path / "trace_0").ops
    assert [(op.in_count, op.site) for op in ops] == [(it, f"job.py:{at % 7 + 1}") for at, it in enumerate(counts)]


def test_a_trace_of_our_own_may_be_compressed_or_piped(tmp_path):
    imported(tmp_path, save(tmp_path / "dumps", hang()))
    text = run(["commtrace", "export", tmp_path / "dumps", "--format", "jsonl", "-o", "-"]).stdout.encode()
    for content in ((tmp_path / "imported.msgpack").read_bytes(), text):
        (tmp_path / "packed").write_bytes(gzip.compress(content))
        assert verdicts(tmp_path / "packed") == BLAME
        piped = subprocess.run(
            ["commtrace", "check", "/dev/stdin"], input=content, env=environment(), capture_output=True
        )
        assert b"rank_stalled on rank 2" in piped.stdout
