"""Files that torch writes in a job which the hook records at the same time."""

from collections import Counter

import pytest

import commtrace
from diagnoses import check, forked, verdicts
from importing.reading import fields, imported, notes, replay
from support import run

SIZES = "kind dtype in_count out_count"
STEPS, PROFILED_STEPS = 3, 2


def run_job(folder, *flags):
    """The hook's trace of dumps.py, which leaves torch's files in `folder`."""
    settings = {"COMMTRACE_DIR": folder / "shards", "TORCH_FR_BUFFER_SIZE": 2000}
    run(forked("dumps.py", folder, "--stall", 2, *flags), settings)
    return commtrace.load(folder / "shards")


def whole_steps(recorded, rank, steps):
    """A rank's ops in the last steps before the stall. Each step ends in a barrier."""
    ops = recorded.ranks[rank].ops
    ends = [0] + [at + 1 for at, op in enumerate(ops) if op.kind == "barrier"]
    return ops[ends[STEPS - steps] : ends[STEPS]]


def messages(ops):
    return [op for op in ops if op.key.is_p2p]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gloo")


@pytest.fixture(scope="module")
def recorded(folder):
    return run_job(folder)


@pytest.mark.parametrize("form", ["pickle", "json"])
def test_gloo_dumps_have_the_recorded_ops(folder, recorded, tmp_path, form):
    trace = imported(tmp_path, folder / form)
    is_old = "leaves out of gloo's dumps" in notes(trace)
    for rank in range(4):
        expected = fields(recorded, whole_steps(recorded, rank, STEPS), f"{SIZES} group peer")
        if is_old:
            # This torch lists no messages, and shows a reduce-scatter as the all-reduce that gloo makes of it.
            expected = [
                ("all_reduce", op[1], op[2], op[2], *op[4:]) if op[0] == "reduce_scatter" else op
                for op in expected
                if op[0] not in ("send", "recv")
            ]
        assert fields(trace, trace.ranks[rank].ops, f"{SIZES} group peer") == expected
    assert {op.kind: op.root for op in trace.ops if op.kind in ("gather", "scatter")} == {"gather": 3, "scatter": 1}
    assert {op.site and op.site.split(":")[0] for op in trace.ops} == {"dumps.py" if form == "pickle" else None}
    assert verdicts(folder / form) == []
    assert replay(folder / form, "--pace", "none")["ops_replayed"] == len(trace.ops)


def test_gloo_dumps_of_a_stalled_pipeline_blame_nobody_else(folder, recorded):
    diagnosis = check(folder / "stalled" / "pickle")
    hides_messages = any("leaves out of gloo's dumps" in note for note in diagnosis["notes"])
    found = [(finding["kind"], finding["culprits"]) for finding in diagnosis["findings"]]
    assert found == ([] if hides_messages else [("rank_stalled", [2])])


@pytest.mark.parametrize("form", ["execution", "profiler"])
def test_a_profile_has_the_recorded_ops(folder, recorded, tmp_path, form):
    trace = imported(tmp_path, folder / form)
    for rank in range(4):
        ours, theirs = trace.ranks[rank].ops, whole_steps(recorded, rank, PROFILED_STEPS)
        names = f"{SIZES} in_splits out_splits peer tag"
        assert fields(trace, ours, names) == fields(recorded, theirs, names)
        # gloo's events name no group, so only the ops on the whole world are sure to be found on theirs.
        pairs = zip(fields(trace, ours, "root group"), fields(recorded, theirs, "root group"), strict=True)
        assert all(found == known for found, known in pairs if len(known[1]) == 4)
    assert "guessed" in notes(trace)
    assert verdicts(folder / form) == []
    assert replay(folder / form, "--pace", "none")["ops_replayed"] == len(trace.ops)


def test_a_folder_with_all_of_them_needs_a_choice(folder, recorded):
    files = [folder / name for name in ("pickle", "execution", "profiler")]
    listing = run(["commtrace", "import", *files, "-o", "/dev/null"], status=1).stderr
    assert all(words in listing for words in ("--world", "flight-recorder", "execution-trace", "kineto"))
    assert "196 ops" in run(["commtrace", "import", *files, "--world", "kineto", "-o", "/dev/null"]).stderr


def test_gloo_dumps_after_a_timeout_blame_the_rank_that_never_came(tmp_path):
    run(forked("timeout.py", tmp_path, ranks=3), {"TORCH_FR_BUFFER_SIZE": 5})
    (finding,) = check(tmp_path)["findings"]
    assert (finding["kind"], finding["culprits"], finding["key"]) == ("rank_stalled", [1], [13, False, 0])


@pytest.mark.gpu
def test_nccl_files_with_batched_messages_have_the_recorded_ops(tmp_path):
    recorded = run_job(tmp_path, "--backend", "nccl")
    forms = {"pickle": STEPS, "json": STEPS, "execution": PROFILED_STEPS, "profiler": PROFILED_STEPS}
    traces = {form: imported(tmp_path, tmp_path / form) for form in forms}
    for form, steps in forms.items():
        trace, is_dump = traces[form], steps == STEPS
        for rank in range(4):
            ours, theirs = trace.ranks[rank].ops, whole_steps(recorded, rank, steps)
            names = f"{SIZES} group peer member"
            assert fields(trace, messages(ours), names) == fields(recorded, messages(theirs), names), (form, rank)
            expected = fields(recorded, theirs, f"{SIZES} group")
            if is_dump:
                # A dump has an uneven all-gather as the broadcasts that torch makes of it.
                shares = [("broadcast", "float32", 111 + by, 111 + by, (0, 1, 2, 3)) for by in range(4)]
                is_uneven = [op.kind == "all_gather" and bool(op.out_splits) for op in theirs]
                expected = [
                    it for op, is_so in zip(expected, is_uneven, strict=True) for it in (shares if is_so else [op])
                ]
            assert fields(trace, ours, f"{SIZES} group") == expected, (form, rank)
        assert Counter(op.member for op in messages(trace.ranks[1].ops))[3] == steps
        assert [found for found in verdicts(tmp_path / form) if found[1] == "error"] == [], form
    assert replay(tmp_path / "pickle", "--pace", "none")["ops_replayed"] == len(traces["pickle"].ops)
    assert verdicts(tmp_path / "stalled" / "pickle")[0] == ("rank_stalled", "error", [2])
