"""A torch in which something that the recorder leans on has changed costs only that, and the trace says so."""

import sys
import types
from collections import Counter

import pytest

import commtrace
from commtrace import _features
from commtrace._patches import Patches
from diagnoses import check
from support import JOBS, run, warm


def seen(rank):
    """What a lost patch could take from a trace."""
    events = Counter(it["event"] for it in rank.records if it["event"] in ("new_group", "destroy_group", "step"))
    return events, {(wait.key, wait.member) for wait in rank.waits}, [(op.key, op.member, op.peer) for op in rank.ops]


def test_each_renamed_name_and_changed_signature_fails_alone(tmp_path):
    result = run(warm(JOBS / "changed_torch.py", tmp_path))
    assert "so some or all ops are not seen" in result.stderr
    assert "unrecorded" not in result.stderr
    traces = {folder.name: commtrace.load(folder) for folder in sorted(tmp_path.iterdir()) if folder.is_dir()}
    assert traces.keys() >= {
        "native-renamed-distributed_c10d._new_process_group_helper",
        "native-renamed-_C._dispatch_keyset_full_after",
        "native-signature-Future.then",
        "portable-renamed-Work.unbox",
        "portable-signature-Work.is_completed",
    }
    without_ops = []
    for name, trace in traces.items():
        unchanged = traces[f"{name.partition('-')[0]}-unchanged-torch"]
        for rank, usual in zip(trace.ranks, unchanged.ranks, strict=True):
            notes = [note["text"] for note in rank.events("note")]
            assert rank.end.state == "finished", name
            assert notes == [] if trace is unchanged else notes or seen(rank) == seen(usual), name
            if [op.kind for op in rank.ops] != [op.kind for op in usual.ops]:
                assert any("some or all ops are not seen" in note for note in notes), name
                without_ops.append(name.rpartition(".")[2])
        assert check(tmp_path / name)["findings"] == [], name
    assert set(without_ops) == {"_dispatch_get_all_op_names", "unbox"}, "what a hook on the ops cannot do without"


def test_a_method_that_has_moved_to_a_base_class_is_patched_and_restored():
    class Base:
        def wait(self):
            return "waited"

    class Work(Base):
        pass

    patches = Patches()

    @patches.replace(Work)
    def wait(self):
        return f"seen, {Base.wait(self)}"

    assert (Work().wait(), Base().wait()) == ("seen, waited", "waited")
    patches.undo()
    assert (Work().wait(), "wait" in vars(Work)) == ("waited", False)


def test_a_function_that_has_moved_is_patched_where_its_callers_are(monkeypatch):
    new, old = types.ModuleType("new"), types.ModuleType("old")
    exec("def helper(): return 'plain'\ndef caller(): return helper()", vars(new))
    monkeypatch.setitem(sys.modules, "new", new)
    old.helper, patches = new.helper, Patches()
    patches.replace(old, "helper")(lambda: "seen")
    assert new.caller() == "seen"
    patches.undo()
    assert (new.caller(), old.helper) == ("plain", new.helper)


@pytest.mark.parametrize("target", [staticmethod(len), classmethod(len), property(len), len, int, None])
def test_what_no_function_can_stand_in_for_is_left_alone_with_the_rest_of_its_part(monkeypatch, target):
    monkeypatch.setattr(_features, "_lost", {})
    owner = type("Owner", (), {"first": lambda self: "plain", "second": target})
    with Patches().of(_features.Feature("waits are not seen", "waits")) as part:
        part.replace(owner, "first")(lambda self: "seen")
        part.replace(owner, "second")(lambda self: "seen")
    assert (owner().first(), vars(owner)["second"], _features.is_unseen("waits")) == ("plain", target, True)


def test_a_lost_patch_does_not_fail_the_self_test():
    code = "import torch; del torch.autograd.graph._engine_run_backward\n"
    code += "from commtrace._torch import self_test; self_test.run(self_test.ops)"
    assert run(warm("-c", code)).stdout == "passed ops\n"
