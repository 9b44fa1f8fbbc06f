"""The eight workloads on four ranks, against torch's own profiler and against a run without the recorder."""

import json
from pathlib import Path

import pytest

import commtrace
from support import WORKLOADS, run, torchrun
from traces import assert_sound, site_of

STEPS = 3


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def survey(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("survey") / request.param
    run(torchrun("survey.py", folder, request.param, *WORKLOADS))
    return folder


@pytest.mark.parametrize("hook", ["native", "portable"])
class TestSurvey:
    @pytest.mark.parametrize("name", WORKLOADS)
    def test_every_call_is_recorded_and_no_result_changes(self, survey: Path, hook: str, name: str) -> None:
        trace = commtrace.load(survey / name / hook)
        assert_sound(trace, hook)
        assert trace.world_size == 4
        for rank in trace.ranks:
            seen = json.loads((survey / name / f"rank{rank.rank}.json").read_text())
            assert sum(not op.same_call for op in rank.ops) == seen["calls"] > 0
            assert seen["checksums"][hook] == seen["checksums"]["plain"]
            assert {op.site.partition(":")[0] for op in rank.ops} == {"workloads.py"}
            if survey.name == "nccl":
                done = [commtrace.Key(*record["key"]) for record in rank.events("done") if record["key"]]
                assert sorted(done) == sorted({op.key for op in rank.ops if op.graph is None})
                assert rank.events("device")[0]["tracks_completion"]

    def test_ddp_waits_for_each_bucket_at_the_end_of_backward(self, survey: Path, hook: str) -> None:
        for rank in commtrace.load(survey / "ddp" / hook).ranks:
            buckets = [op for op in rank.ops if op.kind == "all_reduce"]
            waits = [wait for wait in rank.waits if wait.by_future]
            assert len(buckets) > STEPS
            assert [wait.key for wait in waits] == [op.key for op in buckets]
            assert {call.site for call in buckets + waits} == {site_of("workloads.py", "loss.backward()")}
            assert {wait.blocks for wait in waits} == {survey.name == "gloo"}

            calls = [it["event"] for it in rank.records if it["event"] in ("op", "wait", "return", "step")]
            per_step = calls[::-1].index("op") - 3
            assert per_step > 1
            assert calls[-per_step - 4 :] == ["op", "return", *["wait"] * per_step, "return", "step"]
            assert [step["source"] for step in rank.events("step")] == ["optimizer"] * STEPS

    def test_keys_tell_apart_ops_of_equal_seq(self, survey: Path, hook: str) -> None:
        for rank in commtrace.load(survey / "same_seq" / hook).ranks:
            keys = [op.key for op in rank.ops[:4]]
            assert ({key.seq for key in keys}, len(set(keys))) == ({1}, 4)
            assert [wait.key for wait in rank.waits[:4]] == keys[::-1]

    def test_meshes_name_their_groups(self, survey: Path, hook: str) -> None:
        trace = commtrace.load(survey / "tensor_parallel" / hook)
        used = {(group.description, group.ranks) for op in trace.ops for group in [trace.groups[op.key.pg_id]]}
        assert used >= {("mesh_dp", (0, 2)), ("mesh_dp", (1, 3)), ("mesh_tp", (0, 1)), ("mesh_tp", (2, 3))}
