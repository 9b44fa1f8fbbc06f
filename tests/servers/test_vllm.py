"""vLLM's own Python runs on the stand-in, unchanged and with no flag, and with DeepEP's and FlashInfer's."""

import pytest

import commtrace
from diagnoses import check, verdicts
from serving import HANG_TIMEOUT_S, device_ops, notes, passes, preloaded, record
from support import run
from traces import assert_sound, site_of

JOB = "vllm_server.py"
LAYERS, DECODES = 3, 6


def line(text, job=JOB):
    return site_of(f"serving/{job}", text).removeprefix("serving/")


@pytest.fixture(scope="module")
def env():
    with preloaded("vllm_kernels") as env:
        yield env


@pytest.fixture(scope="module")
def healthy(env, tmp_path_factory):
    """It idles for longer than the hang timeout."""
    options = ["--hang-timeout", HANG_TIMEOUT_S]
    return record(env, tmp_path_factory.mktemp("vllm"), JOB, "healthy", "--pause", 2 * HANG_TIMEOUT_S, options=options)


def test_every_op_is_recorded_once(healthy):
    trace = commtrace.load(healthy)
    assert_sound(trace, "native")
    for rank in (0, 1):
        assert device_ops(trace, rank) == {
            ("pynccl", "all_reduce", False): 2 + 2 * LAYERS,  # with one for each communicator that is made
            ("pynccl", "all_gather", False): 2 + DECODES,
            ("custom ops", "vllm::custom_all_reduce", True): LAYERS,
            ("custom ops", "vllm::custom_all_reduce", False): LAYERS,
        }
        assert len(trace.ranks[rank].events("graph_launch")) == DECODES


def test_a_forward_pass_is_a_step_that_ends_after_its_sampling(healthy):
    for rank in commtrace.load(healthy).ranks:
        decodes = [("decode", "full", 2)] * DECODES
        assert passes(rank) == [("prefill", "none", 40), ("mixed", "none", 21), *decodes, ("idle", "none", None)]
        order = [it.get("kind", "step") for it in rank.records if it["event"] in ("op", "step")]
        assert [order[at - 1] for at, event in enumerate(order) if event == "step"][:-1] == ["all_gather"] * 8


def test_an_idle_server_is_no_hang(healthy):
    assert verdicts(healthy) == []
    for rank in commtrace.load(healthy).ranks:
        longest = max(span["duration_ns"] for span in rank.events("host_span") if span["kind"] == "idle")
        assert longest > HANG_TIMEOUT_S * 1e9


def test_it_replays(healthy):
    run(["replay", healthy, "--backend", "cpu", "--verify"])


@pytest.mark.parametrize("scenario", ["skips_eager", "skips_graph"])
def test_a_rank_that_skips_a_forward_pass_is_named_with_the_line(env, tmp_path, scenario):
    first = check(record(env, tmp_path, JOB, scenario, hangs=True))["findings"][0]
    assert (first["kind"], first["culprits"], first["site"]) == ("missing_op", [1], line("# layer"))
    assert "vLLM's message queue" in " ".join([first["message"], *first["details"]])


def test_data_parallel_ranks_in_mixed_graph_modes_are_found(env, tmp_path):
    trace = record(env, tmp_path, JOB, "mixes_modes")
    assert verdicts(trace) == [("mixed_graph_modes", "warning", [1])]
    assert check(trace)["findings"][0]["site"] == line("# experts")
    assert [passes(rank)[2][1] for rank in commtrace.load(trace).ranks] == ["full", "none"]


def test_an_engine_idles_on_its_input_queue_but_not_in_a_request(env, tmp_path):
    trace = record(env, tmp_path, JOB, "engine_is_rank", "--pause", 2 * HANG_TIMEOUT_S, hangs=True)
    first = check(trace)["findings"][0]
    assert (first["severity"], first["culprits"], first["site"]) == ("error", [1], line("# request"))


def test_its_own_kernels_are_custom_ops_also_in_compiled_code(env, tmp_path):
    trace = commtrace.load(record(env, tmp_path, "vllm_kernels.py"))
    assert_sound(trace, "native")
    fusion, reduce = ("flashinfer::allreduce_fusion", "all_reduce", 4096, 4096), ("all_reduce", 128, 128)
    for rank in trace.ranks:
        assert [(op.name, op.like, op.in_count, op.out_count) for op in rank.ops if op.name] == [
            ("vllm::custom_all_gather", "all_gather", 128, 256),
            ("vllm::custom_reduce_scatter", "reduce_scatter", 128, 64),
            ("vllm::quick_all_reduce", *reduce),
            ("symm_mem::two_shot_all_reduce_", *reduce),
            fusion,
            *[("vllm::custom_all_reduce", *reduce), fusion] * 2,
        ]


def test_dispatch_and_combine_are_custom_ops_with_their_waits(env, tmp_path):
    path = record(env, tmp_path, "experts.py", "healthy")
    trace = commtrace.load(path)
    assert_sound(trace, "native")
    assert (verdicts(path), notes(trace)) == ([], set())
    for rank in trace.ranks:
        once = (3 + rank.rank) * 128
        low_latency = [
            ("deep_ep::low_latency_dispatch", "float8_e4m3fn", 4 * once, True),
            ("deep_ep::low_latency_combine", "bfloat16", 4 * once, True),
        ]
        dispatch = ("deep_ep::dispatch", "bfloat16", 2 * once, True)
        ops = [op for op in rank.ops if op.name]
        assert [(op.name, op.dtype, op.in_count, op.is_async) for op in ops] == [
            *low_latency * 2,
            *[dispatch, ("deep_ep::combine", "bfloat16", 2 * once, False)],
            ("flashinfer::dispatch", "bfloat16", 2 * once, False),
            ("flashinfer::combine", "bfloat16", 2 * 16 * 128, False),
            *[dispatch, ("deep_ep::combine", "bfloat16", once, False)] * 5,
        ]
        assert [op.graph is not None for op in ops[:3]] == [True, True, False]
        waited = [wait.key for wait in rank.waits if wait.key.pg_id == ops[0].key.pg_id]
        assert waited == [op.key for op in ops if op.is_async]
    run(["replay", path, "--backend", "cpu", "--verify"])


def test_a_rank_that_skips_a_combine_is_named_with_the_line(env, tmp_path):
    first = check(record(env, tmp_path, "experts.py", "skips_combine", hangs=True))["findings"][0]
    assert (first["kind"], first["culprits"], first["site"]) == ("missing_op", [1], line("# combine", "experts.py"))
