"""`export --format execution-trace`, read back and as PARAM's comm_replay reads it."""

import json

import pytest

import commtrace
from diagnoses import forked
from importing.reading import fields, imported, replay, show
from support import run

KEPT = "key kind dtype in_count out_count in_splits out_splits is_async root peer tag member reduce_op group"


def export(trace, folder, *flags, status=0):
    return run(["commtrace", "export", trace, "--format", "execution-trace", "-o", folder, *flags], status=status)


def waits(rank):
    return [(wait.key, wait.member) for wait in rank.waits]


@pytest.fixture
def text(tmp_path):
    """Three ranks, with a collective and a message of equal numbers in flight on a group of two."""
    lines = [{"event": "group", "pg_id": 0, "ranks": [0, 1, 2]}, {"event": "group", "pg_id": 5, "ranks": [2, 0]}]
    for rank in range(3):

        def op(key, kind, ours, theirs, rank=rank, **rest):
            counts = {"dtype": "bfloat16", "in_count": ours, "out_count": theirs}
            return {"event": "op", "rank": rank, "key": key, "kind": kind, **counts, **rest}

        lines.append(op([1, False, 0], "all_gather", rank + 1, 6, out_splits=[1, 2, 3]))
        lines.append(op([2, False, 0], "reduce_scatter", 6, rank + 1, in_splits=[1, 2, 3], reduce_op="max"))
        if rank != 1:
            lines.append(op([1, False, 5], "broadcast", 7, 7, root=0, **{"async": True}))
            message = ("send", 9, 0) if rank else ("recv", 0, 9)
            lines.append(op([1, True, 5], *message, peer=2 - rank, member=0, **{"async": True}))
            lines += [{"event": "wait", "rank": rank, "key": [1, is_p2p, 5]} for is_p2p in (True, False)]
        lines.append({"event": "step", "rank": rank})
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path / "trace.jsonl"


def assert_kept(source, tmp_path):
    export(source, tmp_path / "export")
    before, after = commtrace.load(source), imported(tmp_path, tmp_path / "export")
    for ours, theirs in zip(after.ranks, before.ranks, strict=True):
        assert fields(after, ours.ops, KEPT) == fields(before, theirs.ops, KEPT)
        assert waits(ours) == waits(theirs)
    assert show(tmp_path / "export")["steps"] == show(source)["steps"]
    result = replay(tmp_path / "export", "--pace", "none")
    assert (result["ops_replayed"], result["waits_matched"]) == (len(before.ops), len(before.waits))


def test_export_then_import_keeps_a_written_trace(text, tmp_path):
    assert_kept(text, tmp_path)


@pytest.mark.parametrize("job", [("dumps.py", "files"), ("workloads.py", "ddp", "--steps", 3)], ids=lambda job: job[0])
def test_export_then_import_keeps_a_recorded_job(tmp_path, job):
    run(["commtrace", "record", "--", *forked(*job)], cwd=tmp_path)
    assert_kept(tmp_path / "trace.msgpack", tmp_path)


def test_the_layout_is_the_one_that_comm_replay_reads(text, tmp_path):
    export(text, tmp_path / "export")
    assert sorted(path.name for path in (tmp_path / "export").iterdir()) == [f"rank-{rank}.json" for rank in range(3)]
    content = json.loads((tmp_path / "export" / "rank-2.json").read_text())
    assert content["schema"] == "1.1.1-chakra.0.0.4"
    assert content.keys() >= {"pid", "time", "start_ts", "finish_ts"}
    nodes = {node["id"]: node for node in content["nodes"]}
    assert all(node["ctrl_deps"] in nodes for node in nodes.values())
    (groups,) = [json.loads(it["inputs"]["values"][0]) for it in nodes.values() if "process_group:init" in it["name"]]
    assert [(group["pg_name"], group["ranks"], group["group_size"]) for group in groups] == [
        ("0", [], 3),
        ("5", [2, 0], 2),
    ]

    def record(node):
        attributes = {attribute["name"]: attribute["value"] for attribute in node["attrs"]}
        key, _, position = node["inputs"]["values"][-9:-6]
        return attributes["collective_name"], attributes["pg_name"], key, position, attributes["in_msg_nelems"]

    assert [record(node) for node in nodes.values() if node["name"] == "record_param_comms"][2:] == [
        ("broadcast", "5", [1, False], 1, 7),
        ("send", "5", [1, True], 1, 9),
        ("wait", "5", [1, True], 0, 0),
        ("wait", "5", [1, False], 0, 0),
    ]


def test_an_earlier_export_is_replaced_whole_and_only_with_force(text, tmp_path):
    (folder := tmp_path / "export").mkdir()
    for name in ("rank-7.json", "notes.txt"):
        (folder / name).write_text("earlier")
    assert "--force" in export(text, folder, status=1).stderr
    export(text, folder, "--force")
    assert sorted(path.name for path in folder.iterdir()) == ["notes.txt", "rank-0.json", "rank-1.json", "rank-2.json"]
    for path in ("-", folder / "notes.txt"):
        assert "no folder" in export(text, path, status=1).stderr


def test_a_folder_with_the_name_of_a_ranks_file_is_refused_and_nothing_is_removed(text, tmp_path):
    export(text, folder := tmp_path / "export")
    (folder / "rank-7.json").mkdir()
    (folder / "rank-7.json" / "notes.txt").write_text("earlier")
    before = sorted(folder.rglob("*"))
    assert "rank-7.json is a folder" in export(text, folder, "--force", status=1).stderr
    assert sorted(folder.rglob("*")) == before
