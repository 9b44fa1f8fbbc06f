"""The eight workloads on four ranks, against torch's own profiler and against a run without the recorder."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

import commtrace
from support import WORKLOADS, run, torchrun
from traces import assert_sound, calls, site_of

STEPS = 3


@dataclass
class Survey:
    backend: str
    folder: Path

    def __truediv__(self, name: str) -> Path:
        """A workload's folder. On the host, starting the ranks takes longer than all eight, so they share one job."""
        if not self.folder.joinpath(name).exists():
            run(torchrun("survey.py", self.folder, self.backend, *(WORKLOADS if self.backend == "gloo" else [name])))
        return self.folder / name


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def survey(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Survey:
    return Survey(request.param, tmp_path_factory.mktemp("survey"))


@pytest.mark.parametrize("hook", ["native", "portable"])
class TestSurvey:
    @pytest.mark.parametrize("name", WORKLOADS)
    def test_every_call_is_recorded_and_no_result_changes(self, survey: Survey, hook: str, name: str) -> None:
        trace = commtrace.load(survey / name / hook)
        assert_sound(trace, hook)
        assert trace.world_size == 4
        for rank in trace.ranks:
            seen = json.loads((survey / name / f"rank{rank.rank}.json").read_text())
            assert sum(not op.same_call for op in rank.ops) == seen["calls"] > 0
            assert seen["checksums"][hook] == seen["checksums"]["plain"]
            assert {op.site.partition(":")[0] for op in rank.ops} == {"workloads.py"}
            if survey.backend == "nccl":
                done = [commtrace.Key(*record["key"]) for record in rank.events("done") if record["key"]]
                assert sorted(done) == sorted({op.key for op in rank.ops if op.graph is None})
                assert rank.events("device")[0]["tracks_completion"]

    def test_ddp_waits_for_each_bucket_at_the_end_of_backward(self, survey: Survey, hook: str) -> None:
        for rank in commtrace.load(survey / "ddp" / hook).ranks:
            buckets = [op for op in rank.ops if op.kind == "all_reduce"]
            waits = [wait for wait in rank.waits if wait.by_future]
            assert len(buckets) > STEPS
            assert [wait.key for wait in waits] == [op.key for op in buckets]
            assert {call.site for call in buckets + waits} == {site_of("workloads.py", "loss.backward()")}
            assert {wait.blocks for wait in waits} == {survey.backend == "gloo"}

            assert re.fullmatch(r" return( wait){2,} return step", calls(rank).rpartition("op")[2])
            assert [step["source"] for step in rank.events("step")] == ["optimizer"] * STEPS

    def test_keys_tell_apart_ops_of_equal_seq(self, survey: Survey, hook: str) -> None:
        for rank in commtrace.load(survey / "same_seq" / hook).ranks:
            keys = [op.key for op in rank.ops[:4]]
            assert ({key.seq for key in keys}, len(set(keys))) == ({1}, 4)
            assert [wait.key for wait in rank.waits[:4]] == keys[::-1]

    def test_meshes_name_their_groups(self, survey: Survey, hook: str) -> None:
        trace = commtrace.load(survey / "tensor_parallel" / hook)
        used = {(group.description, group.ranks) for op in trace.ops for group in [trace.groups[op.key.pg_id]]}
        assert used >= {("mesh_dp", (0, 2)), ("mesh_dp", (1, 3)), ("mesh_tp", (0, 1)), ("mesh_tp", (2, 3))}


@pytest.mark.gpu
@pytest.mark.parametrize("hook", ["native", "portable"])
@pytest.mark.parametrize("survey", ["nccl"], indirect=True)
class TestOnDevice:
    def test_decode_captures_once_and_launches_each_step(self, survey: Survey, hook: str) -> None:
        for rank in commtrace.load(survey / "decode" / hook).ranks:
            (capture,) = rank.events("graph_capture")
            assert [op.graph for op in rank.ops] == [None, None, capture["graph"], capture["graph"]]
            assert {op.stream for op in rank.ops[2:]} == {capture["stream"]}
            assert [launch["graph"] for launch in rank.events("graph_launch")] == [capture["graph"]] * STEPS
            assert [done["launch"] for done in rank.events("done") if not done["key"]] == [1, 2, 3]

    def test_fsdp_orders_each_all_gather_by_an_event(self, survey: Survey, hook: str) -> None:
        for rank in commtrace.load(survey / "fsdp" / hook).ranks:
            (gather_stream,) = {op.stream for op in rank.ops if op.kind == "all_gather"}
            recorded_on, waits = {}, 0
            for record in rank.records:
                if record["event"] == "event_record":
                    recorded_on[record["id"]] = record.get("stream", 0)
                elif record["event"] == "stream_wait":
                    waits += (recorded_on[record["id"]], record.get("stream", 0)) == (gather_stream, 0)
            assert waits >= sum(op.kind == "all_gather" for op in rank.ops)
            assert len(recorded_on) < 32, "ids are reused"
            callers = {thread["id"]: thread.get("caller") for thread in rank.events("thread")}
            assert {callers[op.thread] for op in rank.ops if op.kind == "reduce_scatter"} == {0}
