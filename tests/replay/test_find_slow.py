"""`replay --find-slow` on hosts that are namespaces: gloo over real links, and NCCL's path on the stand-in."""

import json
import os
import signal
from pathlib import Path

import pytest

from programs import Program
from slow_hosts import allocation
from stand_in import for_replay, read_log
from support import processes_using, run

ROOT = Path(__file__).parents[2]
CORPUS = ROOT / "tests" / "corpus" / "traces"
# So low that the links, and not a busy machine's cores, decide the times.
MBITS = 80
SMALL = ["--scale-sizes", "1/8"]
# The stand-in's ops take no time, so all that differs between pairs is noise.
ONLY_HANGS = ["--slow-factor", 1e9]


@pytest.fixture(scope="module")
def gloo():
    with allocation(4, "gloo") as made:
        yield made


@pytest.fixture(scope="module")
def nccl():
    with allocation(5, "nccl", for_replay()) as made:
        made.variables = [{**env, "STAND_IN_GPUS": gpu} for env, gpu in zip(made.variables, "abcde", strict=True)]
        yield made


@pytest.fixture
def trace(tmp_path):
    program = Program(4)
    program.everywhere("all_reduce", 1 << 20)
    return program.save(tmp_path)


def named(report):
    return report["slow_hosts"], report["slow_links"]


def test_a_host_at_a_quarter_is_named(gloo, trace):
    gloo.limit([MBITS, MBITS, MBITS // 4, MBITS])
    report = gloo.search(trace, *SMALL)
    assert (named(report), report["exclude"]) == ((["host2"], []), ["host2"])
    [culprit] = report["named"]
    assert (culprit["fault"], culprit["partners"]) == ("slow", ["host0", "host1", "host3"])
    assert culprit["median_ms"] > 1.5 * report["typical_ms"]


def test_equal_hosts_are_alike(gloo, trace):
    gloo.limit([MBITS] * 4)
    result = gloo.run(trace, *SMALL)
    assert (result.returncode, "tried every link\n" in result.stdout, "ALIKE" in result.stdout) == (0, True, True)


def test_equal_hosts_get_no_name_in_20_tries(gloo, trace):
    gloo.limit([MBITS] * 4)
    assert [named(gloo.search(trace, *SMALL)) for _ in range(20)] == [([], [])] * 20


@pytest.mark.long
def test_two_slow_hosts_are_named_by_a_pipelines_messages(gloo):
    gloo.limit([50, 200, 200, 50])
    report = gloo.search(CORPUS / "nccl" / "workloads.pipeline.msgpack")
    assert named(report) == (["host0", "host3"], [])
    assert "send" in {op["kind"] for op in report["sample"]}


@pytest.mark.long
def test_a_cut_link_is_named(gloo, trace):
    gloo.limit([MBITS] * 4)
    with gloo.cut(1, 3):
        report = gloo.search(trace, *SMALL, "--hang-timeout", 5)
    assert (named(report), report["exclude"]) == (([], [["host1", "host3"]]), ["host3"])


@pytest.mark.long
@pytest.mark.parametrize("job", ["workloads.fsdp", "workloads.experts", "workloads.pipeline", "faults.other_root"])
def test_real_jobs_run_on_gloo_with_two_ranks_a_host(gloo, job):
    gloo.limit([1000] * 4)
    report = gloo.part(2).search(CORPUS / "nccl" / f"{job}.msgpack")
    assert (report["verdict"], report["ranks_per_host"]) == ("too_few", 2)


def test_a_host_that_hangs_is_named_and_nothing_is_left(nccl, trace, scratch):
    own = {host: {"TMPDIR": scratch} for host in range(5)}
    own[0] |= {"STAND_IN_STUCK": 1, "STAND_IN_INCOMPLETE": "AllReduce:1"}
    result = nccl.run(trace, "--hang-timeout", 2, *ONLY_HANGS, own=own)
    assert result.returncode == 3
    assert "BAD host host0 hung" in result.stdout
    assert result.stdout.endswith("leave out: --exclude=host0\n")
    assert "tried every link between the hosts that are not named" in result.stdout
    assert (processes_using(scratch), list(scratch.iterdir())) == ([], [])


def test_hosts_that_cannot_start_are_named(nccl, trace, tmp_path):
    own = {1: {"LD_LIBRARY_PATH": tmp_path}, 3: {"COMMTRACE_NCCL": tmp_path / "libnccl.so.2"}}
    report = nccl.search(trace, *ONLY_HANGS, own=own)
    assert named(report) == (["host1", "host3"], [])
    assert [culprit["fault"] for culprit in report["named"]] == ["absent"] * 2
    assert (report["links"], report["links_tried"]) == (3, 3)


@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)])
def test_a_host_that_goes_is_named(nccl, trace, scratch, how):
    own = {2: {"TMPDIR": scratch, "STAND_IN_CREATION_S": 1000}}
    with nccl.part(4).start(trace, "--json", "--hang-timeout", 5, *ONLY_HANGS, own=own) as running:
        running[0].until(lambda: list(scratch.glob("*/*.shard")))
        for process in processes_using(scratch):
            os.kill(int(process.name), how)
        assert running[0].process.wait(100) == 3
        assert named(json.loads(running[0].result().stdout)) == (["host2"], [])


def test_two_hosts_cannot_be_told_apart(nccl, trace):
    assert "has no other to be compared with" in nccl.part(2).run(trace).stdout
    result = nccl.part(2).run(trace, "--hang-timeout", 1, own={1: {"STAND_IN_CREATION_S": 1000}})
    assert (result.returncode, "BAD link host0 + host1 hung" in result.stdout) == (3, True)
    assert "a bad link cannot be told from a bad host" in result.stdout


def test_a_fault_of_all_hosts_is_an_error(nccl, trace, tmp_path):
    own = {host: {"STAND_IN_CREATION_S": 1000} for host in range(3)}
    result = nccl.part(3).run(trace, "--hang-timeout", 0.5, own=own)
    assert (result.returncode, "FAILED: no pair of hosts completed" in result.stdout) == (1, True)


@pytest.mark.parametrize("processes", [1, 2])
def test_ops_keep_their_scope_on_an_allocation_of_another_size(nccl, tmp_path, processes):
    """Four hosts of two ranks, with tensor parallelism within a host, become three."""
    program = Program(8)
    within = [program.group([rank, rank + 1]) for rank in range(0, 8, 2)]
    across = [program.group(list(range(place, 8, 2))) for place in range(2)]
    for rank in program.ranks:
        program.add("process", rank=rank, host=f"gpu{rank // 2}")
        program.op(rank, "all_reduce", 3000, group=within[rank // 2], dtype="bfloat16")
        program.op(rank, "reduce_scatter", 1 << 20, 1 << 18, group=across[rank % 2])
    log = tmp_path / "calls.log"
    own = {host: {"STAND_IN_GPUS": gpus, "STAND_IN_LOG": log} for host, gpus in enumerate(["ab", "cd", "ef"])}
    report = nccl.part(3).search(program.save(tmp_path), *ONLY_HANGS, "--repeat", 2, own=own, processes=processes)
    assert (report["verdict"], report["ranks_per_host"], report["shared_gpus"]) == ("alike", 2, False)
    sample = [(op["kind"], op["dtype"], op["bytes"], op["scope"]) for op in report["sample"]]
    assert sample == [("reduce_scatter", "float32", 4 << 20, "rail"), ("all_reduce", "bfloat16", 6000, "host")]
    # Three trials of four ranks, with a pass that warms up and two that are timed.
    assert [len(read_log(log, name)) for name in ("ncclReduceScatter", "ncclAllReduce")] == [3 * 4 * 3] * 2


@pytest.mark.parametrize("kind", ["broadcast", "reduce", "gather", "scatter", "all_gather", "all_to_all", "barrier"])
def test_every_kind_of_op_can_be_the_sample(nccl, tmp_path, kind):
    program = Program(3)
    counts = {"gather": (5, 15), "scatter": (15, 5), "all_gather": (5, 15)}.get(kind, (15, 15))
    program.everywhere(kind, *counts, root=1)
    report = nccl.part(2).search(program.save(tmp_path), "--ranks", 4)
    [op] = report["sample"]
    assert (report["verdict"], op["kind"]) == ("too_few", kind.replace("barrier", "all_reduce"))
    assert op["bytes"] * op["count"] > 3 << 20


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ([], 1, "compares hosts, and all processes are on"),
        (["--verify"], 2, "--verify does not apply"),
        (["--soak", "3"], 2, "--soak does not apply"),
        (["--slow-factor", "1"], 2, "needed a number above 1"),
    ],
)
def test_what_cannot_be_searched_is_refused(trace, options, status, words):
    assert words in run(["replay", trace, "--find-slow", *options], status=status).stderr
