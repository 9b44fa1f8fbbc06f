"""Execution Traces and profiler traces from older releases of torch."""

from diagnoses import check, verdicts
from importing.reading import fields, imported, notes, replay, show
from importing.written import first_execution_trace, profile


def test_the_first_schema_gives_splits_in_elements_and_keeps_a_wait_from_before(tmp_path):
    (folder := tmp_path / "traces").mkdir()
    for rank in range(3):
        first_execution_trace(folder / f"job7_{rank}.json", rank, [[1, 2, 3], [4, 0, 6], [7, 8, 9]])
    trace = imported(tmp_path, folder)
    assert fields(trace, trace.ranks[1].ops, "kind dtype in_splits out_splits group") == [
        ("all_to_all", "float16", (8, 0, 12), (4, 0, 16), (0, 1, 2))
    ]
    assert [wait.key for wait in trace.ranks[1].waits] == [None, (7, False, 0)]
    result = replay(folder)
    assert (result["status"], result["ops_replayed"], result["waits_matched"]) == ("completed", 3, 3)


def test_a_profile_gives_ops_waits_and_steps_and_says_what_it_lacks(tmp_path):
    trace = imported(tmp_path, profile(tmp_path / "worker9.123.json", 1, 2, [5, 6], step=3))
    assert [(op.in_count, op.t_ns) for op in trace.ranks[1].ops] == [(5, 100_000), (6, 200_000)]
    assert [wait.key for wait in trace.ranks[1].waits] == [op.key for op in trace.ranks[1].ops]
    assert all(words in notes(trace, 1) for words in ("reduce ops", "which op a wait is for"))
    assert trace.ranks[0].end.reason == "its file is missing"
    assert show(tmp_path / "worker9.123.json")["steps"] == 1


def test_one_rank_replays_as_many(tmp_path):
    result = replay(profile(tmp_path / "resnet50.json", 0, 1, [5, 6, 7]), "--ranks", 8)
    assert (result["world_size"], result["ops_replayed"], result["waits_matched"]) == (8, 24, 24)


def test_an_all_to_all_with_only_its_input_replays(tmp_path):
    for rank in range(2):
        path = profile(tmp_path / f"{rank}.json", rank, 2, [8, 5 + rank])
        path.write_text(path.read_text().replace("c10d::allreduce_", "other").replace("all_reduce", "all_to_all"))
    diagnosis = check(tmp_path)
    assert diagnosis["findings"] == []
    assert any("as large as its input" in note for note in diagnosis["notes"])
    assert replay(tmp_path)["ops_replayed"] == 4


def test_windows_that_begin_apart_are_no_disagreement(tmp_path):
    counts = [1, 2, 3, 4] * 3
    for rank in range(3):
        profile(tmp_path / f"{rank}.json", rank, 3, counts[rank == 1 :])
    diagnosis = check(tmp_path)
    assert (diagnosis["findings"], diagnosis["ops"]) == ([], 33)
    assert any("begin at different ops" in note for note in diagnosis["notes"])


def test_a_disagreement_that_no_other_beginning_explains_is_found(tmp_path):
    for rank in range(3):
        profile(tmp_path / f"{rank}.json", rank, 3, [1, 2, 30 if rank == 1 else 3, 4])
    assert verdicts(tmp_path) == [("size_mismatch", "error", [1])]


def test_no_finding_rests_on_a_guessed_group(tmp_path):
    for rank in range(3):
        path = profile(tmp_path / f"{rank}.json", rank, 3, [1, 2, 30 if rank == 1 else 3, 4])
        path.write_text(path.read_text().replace('"pg_config"', '"unread"'))
    diagnosis = check(tmp_path)
    assert diagnosis["findings"] == []
    assert any("which group each op is on" in note for note in diagnosis["notes"])


def test_a_malformed_event_costs_only_itself(tmp_path):
    path = profile(tmp_path / "trace.json", 0, 1, [5, 6])
    odd = '"traceEvents": [{"ph": "X", "name": "say "hi", \n"dur": inf}, {"name": "\xff", "ph": "X"},'
    path.write_bytes(path.read_text().replace('"traceEvents": [', odd).encode("latin-1"))
    assert show(path)["ranks"][0]["ops"] == {"all_reduce": 2}


def test_a_long_profile_with_escapes_in_its_names_is_read_whole(tmp_path):
    path = profile(tmp_path / "trace.json", 0, 1, range(1, 5000))
    path.write_text(path.read_text().replace("record_param_comms", r"record\u005fparam_comms"))
    trace = imported(tmp_path, path)
    assert [op.in_count for op in trace.ops] == list(range(1, 5000))
    assert [wait.key for wait in trace.waits] == [op.key for op in trace.ops]
