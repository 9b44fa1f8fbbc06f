"""The exact records of each form of op in jobs/op_forms.py. Unless a test says otherwise, it looks at rank 2."""

from collections.abc import Callable
from pathlib import Path

import pytest

import commtrace
from commtrace import Op, RankTrace
from support import run, torchrun
from traces import assert_sound, calls, never_waited, site_of

Recorded = Callable[..., RankTrace]
NCCL = pytest.param("nccl", marks=pytest.mark.gpu)
on_gloo = pytest.mark.parametrize("backend", ["gloo"])
on_nccl = pytest.mark.parametrize("backend", [NCCL])
on_both = pytest.mark.parametrize("backend", ["gloo", NCCL])

DEFAULTS = Op(0, commtrace.Key(0, False, 0), "", "float32")
SHOWN = "dtype is_async reduce_op root peer tag in_splits out_splits member same_call in_place scattered"


@pytest.fixture(scope="module")
def folders() -> dict[str, Path]:
    return {}


@pytest.fixture
def recorded(backend: str, hook: str, folders: dict[str, Path], tmp_path_factory: pytest.TempPathFactory) -> Recorded:
    if backend not in folders:
        folder = tmp_path_factory.mktemp(backend)
        run(torchrun("op_forms.py", folder, backend, cold=True))  # whole stacks are compared
        folders[backend] = folder

    def load(form: str, rank: int = 2, sound: bool = True) -> RankTrace:
        trace = commtrace.load(folders[backend] / form / hook)
        if sound:
            assert_sound(trace, hook)
        return trace.ranks[rank]

    return load


def op(kind: str, in_count: int, out_count: int, **fields: object) -> tuple[object, ...]:
    return (kind, in_count, out_count, fields)


def ops(rank: RankTrace) -> list[tuple[object, ...]]:
    """Each op's kind and counts, and those of its other fields that are not at their default."""

    def fields(of: Op) -> dict[str, object]:
        return {name: getattr(of, name) for name in SHOWN.split() if getattr(of, name) != getattr(DEFAULTS, name)}

    return [(each.kind, each.in_count, each.out_count, fields(each)) for each in rank.ops]


@on_both
def test_reductions(recorded: Recorded, backend: str) -> None:
    rank = recorded("reductions")
    assert ops(rank) == [
        op("all_reduce", 6, 6, dtype="int64", reduce_op="max", in_place=True),
        op("all_reduce", 8, 8, dtype="bfloat16", is_async=True, in_place=True),
        op("reduce", 5, 5, dtype="float64", reduce_op="product", root=3, in_place=True),
        op("broadcast", 7, 7, dtype="bool", root=2, in_place=True),
        op("barrier", 0, 0, dtype="unknown"),
    ]
    assert rank.ops[0].site == site_of("op_forms.py", "# the maximum")
    assert [frame.function for frame in rank.ops[0].stack if not frame.internal] == ["reductions", "main", "<module>"]
    assert next(wait.blocks for wait in rank.waits if wait.key == rank.ops[1].key) == (backend == "gloo")
    if backend == "gloo":
        assert calls(rank).split() == ["op", "return", "wait", "return"] * 5


@on_both
def test_gathers(recorded: Recorded) -> None:
    rank = recorded("gathers")
    assert ops(rank) == [
        op("all_gather", 4, 12, in_place=True),
        op("all_gather", 2, 6, scattered=True),
        op("reduce_scatter", 12, 4, reduce_op="min"),
        op("reduce_scatter", 6, 2, scattered=True),
        op("gather", 5, 15, root=2, scattered=True),
        op("scatter", 0, 3, root=3),
    ]
    assert ops(recorded("gathers", 3))[4:] == [op("gather", 5, 0, root=2), op("scatter", 9, 3, root=3, scattered=True)]
    assert rank.ops[0].in_addr - 4 * 4 == rank.ops[0].out_addr == rank.ops[2].in_addr


@on_both
def test_splits_are_in_elements(recorded: Recorded) -> None:
    uneven = op("all_to_all", 12, 12, in_splits=(0, 4, 8), out_splits=(4, 4, 4))
    assert ops(recorded("exchanges")) == [op("all_to_all", 6, 6), uneven]
    assert ops(recorded("exchanges", 1))[1] == op("all_to_all", 12, 0, in_splits=(0, 4, 8), out_splits=(0, 0, 0))


@on_nccl
def test_uneven_lists(recorded: Recorded) -> None:
    assert ops(recorded("uneven_lists")) == [
        op("all_gather", 2, 6, out_splits=(1, 2, 3), scattered=True),
        op("reduce_scatter", 6, 2, in_splits=(1, 2, 3), scattered=True),
        op("all_to_all", 6, 6, in_splits=(1, 2, 3), out_splits=(2, 2, 2), scattered=True),
    ]


@on_both
def test_an_object_collective_is_sizes_and_then_bytes(recorded: Recorded) -> None:
    sizes, data = recorded("objects").ops
    assert (sizes.kind, sizes.dtype, sizes.in_count, sizes.out_count) == ("all_gather", "int64", 1, 3)
    assert (data.kind, data.dtype, data.out_count) == ("all_gather", "uint8", 3 * data.in_count)


@on_both
def test_point_to_point(recorded: Recorded) -> None:
    sender, receiver = recorded("point_to_point", 1), recorded("point_to_point", 3)
    assert ops(sender) == [op("send", 9, 0, dtype="int8", is_async=True, peer=3, tag=5)]
    assert ops(receiver) == [op("recv", 0, 9, dtype="int8", is_async=True, peer=1, tag=5)]
    assert calls(sender) == calls(receiver) == "op return wait return"


@on_gloo
def test_a_receive_from_any_source_learns_its_sender(recorded: Recorded) -> None:
    rank = recorded("any_source", 1)
    assert ops(rank) == [op("recv", 0, 2, is_async=True)]
    assert [(tuple(source["key"]), source["peer"]) for source in rank.events("source")] == [(rank.ops[0].key, 3)]


@on_both
def test_batches(recorded: Recorded, backend: str) -> None:
    rank = recorded("batches")
    assert ops(rank) == [
        op("send", 3, 0, is_async=True, peer=3, member=0),
        op("recv", 0, 3, is_async=True, peer=1, member=1),
        op("recv", 0, 1, is_async=True, peer=1, member=0),
    ]
    assert [each.key.seq for each in rank.ops] == [1, 1, 2]
    waits = [(1, 0), (1, 1), (2, 0)] if backend == "gloo" else [(1, None), (2, None)]
    assert [(wait.key.seq, wait.member) for wait in rank.waits] == waits


@on_both
def test_a_coalesced_call_is_a_batch_unless_it_has_one_tensor(recorded: Recorded) -> None:
    rank = recorded("coalesced")
    assert ops(rank) == [
        op("all_reduce", 2, 2, is_async=True, member=0, in_place=True),
        op("all_reduce", 3, 3, is_async=True, member=1, same_call=True, in_place=True),
        op("all_reduce", 4, 4, is_async=True, in_place=True),
        op("all_gather", 1, 3, is_async=True, member=0),
        op("all_gather", 2, 6, is_async=True, member=1, same_call=True),
    ]
    assert {wait.member for wait in rank.waits} == {None}


@on_nccl
def test_a_coalescing_block_is_left_after_its_launch(recorded: Recorded) -> None:
    rank = recorded("coalescing_block")
    assert [(each.key.seq, each.member, each.root) for each in rank.ops] == [(1, 0, 1), (1, 1, 2)]
    assert calls(rank) == "op op return wait return"
    assert [tuple(done["key"]) for done in rank.events("done")] == [rank.ops[0].key]


@on_gloo
def test_forms_that_only_gloo_has(recorded: Recorded) -> None:
    listed, second, barrier, sparse = ops(recorded("gloo_only"))
    assert [listed[:3], second[:3]] == [("all_gather", 1, 3), ("all_gather", 2, 6)]
    assert [barrier, sparse] == [op("barrier", 0, 0, dtype="unknown"), op("all_reduce", 4, 4)]


@on_gloo
def test_an_unknown_op_is_custom(recorded: Recorded) -> None:
    rank = recorded("from_a_later_torch")
    assert (ops(rank), rank.ops[0].name) == ([("custom", 5, None, {})], "exchange_")


@on_both
def test_consuming_a_future_or_polling_is_one_wait(recorded: Recorded) -> None:
    waits = recorded("futures").waits
    assert {(wait.key.seq, wait.by_future) for wait in waits} == {(seq, seq < 5) for seq in range(1, 6)}
    assert [wait.blocks for wait in waits if wait.key.seq == 5] == [True]


@on_both
def test_a_dropped_op_gets_no_wait_from_the_barrier_after_it(recorded: Recorded) -> None:
    rank = recorded("dropped", sound=False)
    assert never_waited(rank) == rank.ops[:1]


@on_gloo
def test_an_error_reaches_the_job_and_is_recorded(recorded: Recorded) -> None:
    rank = recorded("refused")
    assert [each.kind for each in rank.ops] == ["all_gather", "barrier"]
    assert [it.get("failed", False) for it in rank.events("return")] == [True, False, False]


@on_both
def test_meta_and_fake_tensors_are_not_recorded(recorded: Recorded) -> None:
    assert calls(recorded("no_data")) == ""


@on_both
@pytest.mark.parametrize("form", ["comm_hook", "static_graph", "joined"])
def test_each_of_ddps_buckets_has_one_wait(recorded: Recorded, form: str) -> None:
    rank = recorded(form, 0, sound=form != "joined")  # join() itself drops the handles of two small ops a step
    buckets = [each.key for each in rank.ops if (each.kind, each.in_count) == ("all_reduce", 20)]
    assert len(buckets) == 3
    assert [wait.key for wait in rank.waits if wait.key in buckets and wait.by_future] == buckets


@on_both
def test_ddp_waits_for_its_map_of_used_parameters(recorded: Recorded) -> None:
    assert sum((each.kind, each.dtype) == ("all_reduce", "int32") for each in recorded("unused_parameters").ops) == 2


@on_both
def test_an_inner_backward_pass_does_not_wait_for_buckets(recorded: Recorded) -> None:
    last_step = calls(recorded("reentrant")).split()[-13:]
    assert last_step == ["op", "return"] * 4 + ["wait"] * 4 + ["return"]


@on_both
def test_threads_have_their_own_ids_and_names(recorded: Recorded) -> None:
    rank = recorded("threads")
    names = {thread["id"]: thread.get("name") for thread in rank.events("thread")}
    assert [names[each.thread] for each in rank.ops] == ["checkpoint", "MainThread"]
    assert rank.ops[1].thread == 0


@on_both
def test_several_and_nested_optimizers_mark_one_step(recorded: Recorded) -> None:
    records = [it for it in recorded("optimizers").records if it["event"] in ("op", "step")]
    marks = ["same" if it.get("same_step") else it.get("source", "op") for it in records]
    assert marks == ["op", "optimizer", "same"] * 3 + ["user"]


@on_both
def test_an_op_at_a_graph_break_is_recorded_once(recorded: Recorded) -> None:
    assert calls(recorded("graph_breaks")) == "op return wait return"


@on_nccl
def test_events_stream_waits_and_host_syncs(recorded: Recorded) -> None:
    rank = recorded("streams")
    ordering = [it for it in rank.records if it["event"] in ("event_record", "stream_wait", "host_sync")]
    assert [(it["event"], it.get("id"), it.get("stream", 0)) for it in ordering[:7]] == [
        ("event_record", 0, 0),
        ("stream_wait", 0, 1),
        ("event_record", 1, 1),
        ("stream_wait", 1, 0),
        ("host_sync", 0, 0),
        ("host_sync", None, 1),
        ("host_sync", None, 0),
    ]
    assert ordering[6]["site"] == site_of("op_forms.py", "# the host reads a value")
    assert [it["id"] for it in ordering[7:-1]] == [2] * 200
    assert ordering[-1].keys().isdisjoint({"id", "stream"})
    assert [stream["priority"] for stream in rank.events("stream")] == [-1]


@on_nccl
def test_only_a_graph_that_communicates_has_launches(recorded: Recorded) -> None:
    rank = recorded("captured")
    graph, _ = (capture["graph"] for capture in rank.events("graph_capture"))
    assert [each.graph for each in rank.ops] == [None, graph]
    assert rank.waits[-1].graph == graph
    assert [launch["graph"] for launch in rank.events("graph_launch")] == [graph, graph]
    # The second launch is its twin's, whose op has times of its own.
    done = [(done.get("launch"), bool(done["key"])) for done in rank.events("done")]
    assert done == [(None, True), (1, False), (2, True), (2, False)]
