"""SGLang's own Python runs on the stand-in, unchanged and with no flag."""

import pytest

import commtrace
from diagnoses import check, verdicts
from serving import HANG_TIMEOUT_S, device_ops, passes, preloaded, record
from support import run
from traces import assert_sound, site_of

JOB = "sglang_server.py"
LAYERS, DECODES = 3, 6


def line(text):
    return site_of(f"serving/{JOB}", text).removeprefix("serving/")


@pytest.fixture(scope="module")
def env():
    with preloaded("sglang_kernels") as env:
        yield env


@pytest.fixture(scope="module")
def healthy(env, tmp_path_factory):
    """It polls for requests for longer than the hang timeout."""
    options = ["--hang-timeout", HANG_TIMEOUT_S]
    return record(
        env, tmp_path_factory.mktemp("sglang"), JOB, "healthy", "--pause", 2 * HANG_TIMEOUT_S, options=options
    )


def test_every_op_is_recorded_once(healthy):
    trace = commtrace.load(healthy)
    assert_sound(trace, "native")
    for rank in (0, 1):
        assert device_ops(trace, rank) == {
            ("tp:pynccl", "all_reduce", False): 1,
            ("tp:pynccl", "all_reduce", True): 2 * LAYERS,
            ("tp:device", "all_reduce", False): LAYERS,
            ("tp:device", "all_gather", False): 3 + DECODES,
        }
        assert len(trace.ranks[rank].events("graph_launch")) == 2 + DECODES
    run(["replay", healthy, "--backend", "cpu", "--verify"])


def test_a_batch_is_a_step(healthy):
    for rank in commtrace.load(healthy).ranks:
        decodes = [("decode", "full", 2)] * DECODES
        assert passes(rank) == [("prefill", "none", 40), ("mixed", "piecewise", 8), *decodes, ("idle", "full", None)]


def test_an_idle_server_is_no_hang_and_writes_nothing(healthy):
    assert verdicts(healthy) == []
    for rank in commtrace.load(healthy).ranks:
        spans = [span for span in rank.events("host_span") if span["kind"] == "idle"]
        assert sum(span["duration_ns"] for span in spans) > HANG_TIMEOUT_S * 1e9
        *_, before, after = (at for at, record in enumerate(rank.records) if record["event"] == "step")
        assert after - before < 50


@pytest.mark.parametrize("scenario", ["skips_eager", "skips_graph"])
def test_a_rank_that_skips_a_forward_pass_is_named_with_the_line(env, tmp_path, scenario):
    first = check(record(env, tmp_path, JOB, scenario, hangs=True))["findings"][0]
    assert (first["kind"], first["culprits"], first["site"]) == ("missing_op", [1], line("# layer"))
    assert "SGLang's request queue" in " ".join([first["message"], *first["details"]])


def test_data_parallel_attention_chains_two_groups_in_one_capture(env, tmp_path):
    trace = record(env, tmp_path, JOB, "attention", ranks=4)
    assert verdicts(trace) == []
    (found,) = check(trace, "--platform", "rocm")["findings"]
    assert (found["kind"], found["culprits"], found["site"]) == ("chained_graph_groups", [0, 1, 2, 3], line("# gather"))
    in_graphs = {(group, kind) for group, kind, is_captured in device_ops(commtrace.load(trace), 0) if is_captured}
    assert in_graphs == {("attention_tp:pynccl", "reduce_scatter"), ("tp:pynccl", "all_gather")}


def test_data_parallel_ranks_in_mixed_graph_modes_hang_and_are_found(env, tmp_path):
    """SGLang takes pynccl's communicator in a graph, and torch's outside one."""
    first = check(record(env, tmp_path, JOB, "mixes_modes", ranks=4, hangs=True))["findings"][0]
    assert (first["kind"], first["severity"]) == ("mixed_graph_modes", "error")
    assert (first["culprits"], first["site"]) == ([2, 3], line("# gather"))


def test_its_own_kernels_are_custom_ops(env, tmp_path):
    trace = commtrace.load(record(env, tmp_path, "sglang_kernels.py"))
    assert_sound(trace, "native")
    for rank in trace.ranks:
        assert [
            (op.name.removeprefix("sglang::"), op.like, op.in_count, op.out_count) for op in rank.ops if op.name
        ] == [
            *[("custom_all_reduce", "all_reduce", 128, 128)] * 2,
            ("quick_all_reduce", "all_reduce", 128, 128),
            ("custom_all_reduce_rmsnorm", "all_reduce", 128, 128),
            ("all_gather_push", "all_gather", 128, 256),
            ("multimem_all_gather", "all_gather", 128, 256),
        ]
