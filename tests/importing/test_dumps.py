"""What is read from Flight Recorder dumps of NCCL, and what is concluded from them."""

import os
import shutil
import tarfile

import pytest

from diagnoses import check, exit_code, verdicts
from importing.reading import fields, imported, notes, refusal, replay, show
from importing.written import dumps, hang, save


def pipeline(steps, stalled=None, library="nccl"):
    """Neighbours exchange a batch in each step, of sizes that change. In the last, one rank may stay away."""
    ranks = dumps(library=library)
    for step in range(steps):
        for dump in ranks:
            peers = [peer for peer in (dump.rank - 1, dump.rank + 1) if 0 <= peer < 4]
            away = stalled if step == steps - 1 else None
            if dump.rank != away:
                batch = [it for peer in peers for it in (("send", peer, step + 1), ("recv", peer, step + 1))]
                dump.messages(*batch, done=away not in peers)
                dump.collective(count=100 + step, done=away is None)
    return ranks


def test_a_batch_keeps_its_members_and_global_ranks(tmp_path):
    ranks = dumps(4, [1, 3])
    ranks[1].messages(("send", 3, 5), ("recv", 3, 6), group=1)
    ranks[3].messages(("recv", 1, 5), ("send", 1, 6), group=1)
    trace = imported(tmp_path, save(tmp_path / "dumps", ranks))
    assert fields(trace, trace.ranks[3].ops, "key kind peer member in_count out_count site") == [
        ((1, True, 1), "recv", 1, 0, 0, 5, "train.py:41"),
        ((1, True, 1), "send", 1, 1, 6, 0, "train.py:41"),
    ]


def test_the_wrapper_of_a_deprecated_collective_is_no_call_site(tmp_path):
    ranks = dumps()
    for dump in ranks:
        dump.collective()
        for file in ("typing_extensions.py", "torch/distributed/distributed_c10d.py"):
            frame = {"name": "wrapper", "filename": f"/env/lib/python3.12/site-packages/{file}", "line": 7}
            dump.entries[0]["frames"].insert(0, frame)
    assert {op.site for op in imported(tmp_path, save(tmp_path / "dumps", ranks)).ops} == {"train.py:40"}


@pytest.mark.parametrize("library", ["nccl", "nccl2", "nccl-lazy"])
@pytest.mark.parametrize("options", [{}, {"ring": 7}, {"ring": 10}, {"ring": 23}, {"only_active": True}], ids=str)
def test_a_pipeline_is_blamed_only_if_it_hung(tmp_path, options, library):
    healthy = check(save(tmp_path / "healthy", pipeline(9, library=library), **options))
    # With only the unfinished entries, a healthy job's dumps hold no ops but the members of marked batches.
    assert exit_code(healthy) == (1 if "only_active" in options and library != "nccl" else 0)
    assert verdicts(save(tmp_path / "hung", pipeline(9, 2, library), **options)) == [("rank_stalled", "error", [2])]


def exchanges(*states, between=True):
    """Two ranks on nccl2 that both send first, once for each of these states of the messages."""
    ranks = dumps(2, library="nccl2")
    for dump in ranks:
        for state, retired in states:
            if between:
                dump.collective(count=1 << 22)
            dump.messages(("send", 1 - dump.rank, 1 << 22), ("recv", 1 - dump.rank, 1 << 22))
            for entry in dump.entries[-2:]:
                entry |= {"state": state, "retired": retired}
    return ranks


def called_through(entries, *functions, line=41):
    for entry in entries:
        inner = [{"name": it, "filename": "/env/torch/distributed/distributed_c10d.py", "line": 7} for it in functions]
        entry["frames"] = [*inner, {"name": "step", "filename": "/job/train.py", "line": line}]


DONE, RETIRED, PENDING = ("completed", True), ("scheduled", True), ("scheduled", False)


@pytest.mark.parametrize("between", [True, False])
@pytest.mark.parametrize("state", [DONE, RETIRED])
def test_unmarked_batches_are_healthy_and_replay(tmp_path, state, between):
    assert verdicts(save(tmp_path, exchanges(state, state, state, between=between))) == []
    assert replay(tmp_path)["ops_replayed"] == (18 if between else 12)


@pytest.mark.parametrize("between", [True, False])
def test_an_unmarked_batch_that_is_stuck_is_no_cycle(tmp_path, between):
    (finding,) = check(save(tmp_path, exchanges(DONE, DONE, PENDING, between=between)))["findings"]
    assert (finding["kind"], finding["key"]) == ("unexplained_hang", [5, True, 0])


def test_stacks_tell_unmarked_batches_apart(tmp_path):
    ranks = exchanges(DONE, DONE, between=False)
    for dump in ranks:
        called_through(dump.entries[:2], "isend", "batch_isend_irecv", line=41)
        called_through(dump.entries[2:], "isend", "batch_isend_irecv", line=42)
        dump.messages(*[("recv" if dump.rank else "send", 1 - dump.rank, 8)] * 2)
        called_through(dump.entries[4:], "isend", "send")
    trace = imported(tmp_path, save(tmp_path / "dumps", ranks))
    assert [(op.key.seq, op.member) for op in trace.ranks[0].ops] == [
        *((seq, member) for seq in (1, 3) for member in (0, 1)),
        *((seq, None) for seq in (5, 6)),
    ]


def test_wrapped_rings_are_lined_up_and_replay(tmp_path):
    folder = save(tmp_path / "dumps", pipeline(9), ring=14)
    trace = imported(tmp_path, folder)
    for rank in trace.ranks:
        assert [(op.key.seq, op.in_count) for op in rank.ops if not op.key.is_p2p] == [(7, 106), (8, 107), (9, 108)]
    assert "left out" in notes(trace)
    assert replay(folder)["ops_replayed"] == len(trace.ops)


@pytest.mark.parametrize("only_active", [False, True])
def test_ranks_whose_devices_died_are_blamed_although_they_went_on_issuing(tmp_path, only_active):
    ranks = dumps(6, [0, 1, 2], [3, 4, 5])
    for dump in ranks:
        dump.collective()
        dump.collective(group=1 + dump.rank // 3)
        dump.collective(
            "all_to_all", 3 * (1 + dump.rank % 3), out=6, group=1 + dump.rank // 3, done=dump.rank not in (1, 5)
        )
        dump.collective(done=False)
    assert verdicts(save(tmp_path, ranks, only_active=only_active)) == [("unexplained_hang", "error", [1, 5])]


@pytest.mark.parametrize(
    ("odd", "kind"),
    [({"count": 9}, "size_mismatch"), ({"dtype": "Half"}, "dtype_mismatch"), ({"name": "broadcast"}, "op_mismatch")],
)
def test_a_disagreement_is_found_in_wrapped_rings(tmp_path, odd, kind):
    ranks = pipeline(5)
    for dump in ranks:
        dump.collective(**(odd if dump.rank == 3 else {}), done=False)
    (finding,) = check(save(tmp_path, ranks, ring=9))["findings"]
    assert (finding["kind"], finding["culprits"], finding["key"]) == (kind, [3], [6, False, 0])


def test_made_up_splits_give_no_finding_and_replay(tmp_path):
    ranks, sent, received = dumps(), [8, 0, 16, 13], [4, 20, 12, 1]
    for dump in ranks:
        dump.collective("all_to_all", sent[dump.rank], out=received[dump.rank])
    folder = save(tmp_path / "dumps", ranks)
    trace = imported(tmp_path, folder)
    assert [(sum(op.in_splits), sum(op.out_splits)) for op in trace.ops] == list(zip(sent, received, strict=True))
    assert "splits are made up" in notes(trace)
    assert (verdicts(folder), replay(folder)["ops_replayed"]) == ([], 4)
    (folder / "trace_3").unlink()
    assert [found[0] for found in verdicts(folder)] == ["interrupted"]


def test_a_batch_may_meet_a_lone_message(tmp_path):
    ranks = dumps(2)
    ranks[0].messages(("send", 1, 5))
    ranks[1].messages(("recv", 0, 5), batch=False)
    assert verdicts(save(tmp_path, ranks)) == []
    assert replay(tmp_path)["ops_replayed"] == 2


def test_a_missing_dump_is_named_and_nobody_else_is_blamed(tmp_path):
    diagnosis = check(save(tmp_path, [dump for dump in hang(culprit=3) if dump.rank != 3]))
    (finding,) = diagnosis["findings"]
    assert (finding["kind"], finding["culprits"], diagnosis["unknown_ranks"]) == ("unexplained_hang", [], [3])
    assert "waiting for rank 3" in finding["message"]


def test_without_the_groups_members_a_hang_blames_nobody(tmp_path):
    ranks = hang(culprit=3)[:3]
    for dump in ranks:
        dump.enqueued.clear()
    diagnosis = check(save(tmp_path, ranks))
    assert [(finding["kind"], finding["culprits"]) for finding in diagnosis["findings"]] == [("unexplained_hang", [])]
    assert any("--world-size" in note for note in diagnosis["notes"])
    assert "waiting for rank 3" in check(tmp_path, "--world-size", 4)["findings"][0]["message"]
    assert show(tmp_path, "--world-size", 4)["world_size"] == 4
    assert "at least 3" in refusal(tmp_path, "--world-size", 2)


def staggered(lead_ns):
    """Rank 2 was dumped first. The others have completed an op with it since, and are in the next."""
    ranks = hang()
    for dump in ranks[:2] + ranks[3:]:
        dump.entries[-1] |= {"state": "completed", "retired": True}
        dump.collective(count=5, done=False)
        dump.entries[-1]["time_created_ns"] += lead_ns
    return ranks


def test_dumps_of_a_running_job_are_no_hang(tmp_path):
    assert verdicts(save(tmp_path / "told", hang()), "--job", "running") == [("interrupted", "warning", [])]
    diagnosis = check(save(tmp_path / "shown", staggered(10**8)))
    assert ([finding["kind"] for finding in diagnosis["findings"]], exit_code(diagnosis)) == (["interrupted"], 0)
    assert any("--job hung" in note for note in diagnosis["notes"])
    assert verdicts(tmp_path / "shown", "--job", "hung") == [("rank_stalled", "error", [2])]


def test_a_dump_from_long_before_the_others_gets_its_rank_no_blame(tmp_path):
    diagnosis = check(save(tmp_path, staggered(3600 * 10**9)))
    assert [(finding["kind"], finding["culprits"]) for finding in diagnosis["findings"]] == [("unexplained_hang", [])]
    assert diagnosis["unknown_ranks"] == [2]


def all_in_one_op():
    ranks = dumps(2)
    for dump in ranks:
        for number in range(20):
            dump.collective(done=number < 19)
    return ranks


def timed_out_on_gloo():
    ranks = hang()
    for entry in (entry for dump in ranks for entry in dump.entries):
        entry |= {"profiling_name": "gloo:all_reduce", "state": "scheduled", "retired": True}
    return ranks


@pytest.mark.parametrize(
    ("job", "kind"), [(hang, "rank_stalled"), (all_in_one_op, "unexplained_hang"), (timed_out_on_gloo, "rank_stalled")]
)
def test_no_verdict_rests_on_a_files_date(tmp_path, job, kind):
    folder, last_ns = save(tmp_path / "dumps", job()), job()[0].entries[-1]["time_created_ns"]
    copied = check(shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy))
    assert copied["findings"][0]["kind"] == kind
    for written_ns in (0, last_ns + 50_000_000):
        for path in folder.iterdir():
            os.utime(path, ns=(0, written_ns))
        with tarfile.open(tmp_path / "archive", "w") as archive:
            archive.add(folder, "dumps")
        assert check(folder) == check(tmp_path / "archive") == copied


def test_a_hang_replays_as_a_hang(tmp_path):
    result = replay(save(tmp_path, hang()), "--hang-timeout", 1, status=3)
    assert (result["status"], result["findings"][0]["culprits"]) == ("hung", [2])
