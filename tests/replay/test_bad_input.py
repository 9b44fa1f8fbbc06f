"""What cannot be replayed is said loudly, with what was needed, what was found and what to do."""

import json

import pytest

from programs import BACKENDS, Program, replay
from support import has_gpu, run


def healthy():
    program = Program(2)
    program.everywhere("all_reduce", 8)
    return program


@pytest.mark.parametrize(
    ("content", "found"),
    [
        (b"", "an empty file"),
        (b"\x89PNG\r\n", "starts with"),
        (b'[{"event": "op"}]', "a JSON array"),
        (b'{"entries": [{"pg_id": null}]}', "JSON that is damaged or of another kind"),
        (b'{\n  "layers": 12\n}', "indented JSON of another kind"),
    ],
)
def test_a_file_that_is_no_trace(tmp_path, content, found):
    (path := tmp_path / "trace.msgpack").write_bytes(content)
    result = run(["replay", path, "--json"], status=1)
    assert result.stdout == ""
    assert all(words in result.stderr for words in ("is not a trace", found, "commtrace record"))


def test_a_trace_that_was_pasted(tmp_path):
    lines = (path := healthy().save(tmp_path)).read_text().strip()
    clean = run(["commtrace", "check", path, "--json"]).stdout
    path.write_text(f"```json\n{lines}\n```\n")
    assert run(["commtrace", "check", path, "--json"]).stdout == clean
    path.write_text(f"\n$ cat trace.jsonl\n{lines}\n")
    message = run(["commtrace", "check", path], status=1).stderr
    assert all(words in message for words in ("line 2", "$ cat trace.jsonl", "remove it"))


def test_an_empty_trace(tmp_path):
    assert "holds no ops" in run(["replay", Program(2).save(tmp_path)], status=1).stderr


@pytest.mark.parametrize("factor", ["0", "-1", "0,5", "1/0", "half", "nan", ""])
def test_a_factor_that_is_none(tmp_path, factor):
    assert "such as 0.1" in run(["replay", healthy().save(tmp_path), f"--scale-sizes={factor}"], status=2).stderr


def test_a_data_parallel_group_that_the_trace_lacks(tmp_path):
    message = run(["replay", healthy().save(tmp_path), "--ranks", 4, "--data-parallel", "dp"], status=1).stderr
    assert all(words in message for words in ("got `dp`", "group 0 (2 ranks)"))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"kind": "custom"}, "custom op"),
        ({"kind": "all_reduce", "dtype": "unknown"}, "dtype is not known"),
        ({"kind": "all_reduce", "reduce_op": "bxor"}, "float32 cannot be reduced with bxor"),
        ({"kind": "all_reduce", "group": 9}, "group 9 is not defined"),
        ({"kind": "all_to_all", "in_splits": [1, 2]}, "splits"),
        ({"kind": "broadcast", "root": 5}, "root is not in group 0"),
    ],
)
def test_an_op_that_cannot_be_replayed(tmp_path, fields, reason):
    program = healthy()
    program.everywhere(count=8, **fields)
    trace = program.save(tmp_path)
    result = run(["replay", trace, "--backend", "cpu", "--json"], status=1)
    report = json.loads(result.stdout)
    assert (report["status"], report["ops_replayed"], report["ops_skipped"]) == ("failed", 2, 2)
    assert reason in result.stderr
    assert replay(trace, "cpu", "--allow-skips")["ops_skipped"] == 2


def test_a_wait_without_its_op(tmp_path):
    program = healthy()
    program.wait(1, [1, True, 0])
    result = run(["replay", program.save(tmp_path), "--backend", "cpu", "--json"], status=1)
    assert json.loads(result.stdout)["waits_unmatched"] == 1
    assert "rank 1: 1 unmatched wait" in result.stderr
    assert "(1, true, 0)" in result.stderr


@pytest.mark.parametrize("backend", BACKENDS)
def test_too_little_memory(tmp_path, backend):
    program = Program(2)
    program.everywhere("all_reduce", 1 << 41)
    message = run(["replay", program.save(tmp_path), "--backend", backend], status=1).stderr
    assert all(words in message for words in ("needs", "MiB are free"))


def test_no_gpu(tmp_path):
    trace, hidden = healthy().save(tmp_path), {"CUDA_VISIBLE_DEVICES": ""}
    message = run(["replay", trace, "--backend", "nccl"], hidden, status=1).stderr
    assert all(words in message for words in ("needs a GPU", "no GPU" if has_gpu() else "found", "--backend cpu"))
    result = run(["replay", trace, "--json"], hidden)
    assert json.loads(result.stdout)["backend"] == "cpu"
    assert "runs on the CPU" in result.stderr


@pytest.mark.gpu
def test_a_library_that_is_not_nccl(tmp_path):
    trace = healthy().save(tmp_path)
    assert "needed NCCL" in run(["replay", trace, "--nccl", trace], status=1).stderr


def test_no_file_is_replaced_without_force(tmp_path):
    trace = healthy().save(tmp_path)
    (kept := tmp_path / "kept").write_text("mine")
    for command in (
        ["replay", trace],
        ["commtrace", "import", trace],
        ["commtrace", "export", trace, "--format=jsonl"],
    ):
        assert "--force" in run([*command, "-o", kept], status=1).stderr
        assert kept.read_text() == "mine"
    run(["commtrace", "import", trace, "-o", kept, "--force"])
    assert replay(kept, "cpu")["ops_replayed"] == 2
