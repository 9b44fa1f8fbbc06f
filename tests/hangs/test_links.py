"""A hang on which all ranks agree is put down to a link, a host or a GPU."""

import contextlib
import json

import pytest

from diagnoses import check
from linked_hosts import STORED, add_links, linked_job, place
from programs import Program
from support import run

SECOND = 10**9
IDLE = ({"posted": 9, "done": 9}, {"posted": 9, "done": 9})
STARVED = ({"posted": 9, "done": 9}, {"posted": 11, "done": 9})
# A socket takes what never arrives. RDMA holds it back for want of the receiver's word.
LOST_IN_A_SOCKET = ({"posted": 10, "done": 10}, {"posted": 11, "done": 9})
LOST_ON_RDMA = ({"posted": 9, "done": 9, "held": 1}, {"posted": 11, "done": 9})
UNREAD = ({"posted": 12, "done": 10}, {"posted": 11, "done": 10, "held": 4})


def hung(ranks=4, ranks_a_host=1, ring=None, written_s=3, **run_fields):
    """All ranks stand in one all-reduce. `ring` has the links that are not starved."""
    program = Program(ranks, backend="nccl", **run_fields)
    program.lines.insert(0, {"event": "run", "world_size": ranks, "origin": "recorded"})
    place(program, ranks_a_host)
    for rank in program.ranks:
        program.add("device", rank=rank, kind="cuda", tracks_completion=True)
        program.op(rank, "all_reduce", 64, t_ns=2 * SECOND, site="train.py:7")
        program.add("stall", rank=rank, t_ns=12 * SECOND, since_ns=2 * SECOND)
    if ring is not None:
        ends = [(rank, (rank + 1) % ranks) for rank in program.ranks if (rank + 1) % ranks_a_host == 0]
        add_links(program, written_s * SECOND, dict.fromkeys(ends, STARVED) | ring, is_still=True)
    return program


def saved(program, folder):
    for rank in program.ranks:
        program.add("end", rank=rank, t_ns=60 * SECOND, state="stalled")
    return program.save(folder)


def first(program, folder):
    return check(saved(program, folder))["findings"][0]


def ways(finding):
    return [(link["from"], link["to"], link["at"]) for link in finding.get("links", [])]


@pytest.mark.parametrize("lost", [LOST_IN_A_SOCKET, LOST_ON_RDMA], ids=["socket", "rdma"])
def test_data_that_both_ends_are_ready_for_is_lost_on_the_path(tmp_path, lost):
    finding = first(hung(ring={(1, 2): lost}), tmp_path)
    assert (finding["kind"], finding["culprits"], finding["fault_in"]) == ("unexplained_hang", [1, 2], "host")
    assert finding["links"] == [{"from": 1, "to": 2, "from_host": "host1", "to_host": "host2", "at": "path"}]
    assert "sent from rank 1 on host1 to rank 2 on host2 has not arrived" in finding["message"]


def test_the_host_at_which_all_lost_links_end_is_named_alone(tmp_path):
    path = saved(hung(8, 2, {(1, 2): LOST_IN_A_SOCKET, (3, 4): LOST_IN_A_SOCKET}), tmp_path)
    assert check(path)["findings"][0]["culprits"] == [2, 3]
    assert run(["commtrace", "check", path, "--hosts"], status=3).stdout == "host1\n"


def test_a_nic_that_is_down_tells_which_end(tmp_path):
    program = hung(ring={(1, 2): LOST_ON_RDMA})
    program.add("health", rank=2, t_ns=4 * SECOND, nics=[{"name": "mlx5_3:1", "is_down": True, "errors": 1}])
    finding = first(program, tmp_path)
    assert finding["culprits"] == [2]
    assert finding["details"][:2] == ["mlx5_3:1 on host2 is down", "mlx5_3:1 on host2 counted 1 error"]


def test_a_host_that_does_not_read_its_data_is_no_fault_of_the_path(tmp_path):
    finding = first(hung(ring={(1, 2): UNREAD}), tmp_path)
    assert (finding["culprits"], finding["confidence"]) == ([2], "suspected")
    assert ways(finding) == [(1, 2, "receiver"), (2, 3, "sender")]


def test_a_host_that_sends_nothing_is_the_sender(tmp_path):
    finding = first(hung(ring={(1, 2): IDLE}), tmp_path)
    assert (finding["culprits"], ways(finding)) == ([2], [(2, 3, "sender")])


@pytest.mark.parametrize(("ring", "written_s"), [({}, 3), ({(1, 2): LOST_ON_RDMA}, 1)], ids=["all wait", "too old"])
def test_counters_that_prove_nothing_narrow_nothing(tmp_path, ring, written_s):
    finding = first(hung(ring=ring, written_s=written_s), tmp_path)
    assert (finding["culprits"], finding["fault_in"], ways(finding)) == ([0, 1, 2, 3], "unknown", [])


def test_without_counters_the_finding_names_the_flag(tmp_path):
    assert any("--nccl-direct" in line for line in first(hung(), tmp_path)["details"])
    assert not any("--nccl-direct" in line for line in first(hung(ring={}), tmp_path)["details"])


@pytest.mark.parametrize(
    ("health", "culprits"), [({"xids": [79]}, [3]), ({"ecc_errors": 2}, [3]), ({"xids": [31]}, [0, 1, 2, 3])]
)
def test_only_a_fault_of_the_gpu_itself_names_it(tmp_path, health, culprits):
    program = hung()
    program.add("health", rank=3, t_ns=4 * SECOND, **health)
    finding = first(program, tmp_path)
    assert (finding["culprits"], finding["fault_in"] == "host") == (culprits, culprits == [3])
    assert finding["details"][0].startswith("rank 3's GPU on host3 ")


def test_a_lost_link_is_a_warning_before_the_hang_timeout(tmp_path):
    finding = first(hung(ring={(1, 2): LOST_ON_RDMA}, timeout_ns=600 * SECOND), tmp_path)
    assert (finding["kind"], finding["severity"], ways(finding)) == ("waiting", "warning", [(1, 2, "path")])


@pytest.mark.parametrize("command", [["merge"], ["merge", "--redact"], ["merge", "--last", 1]], ids=str)
def test_a_copy_of_the_trace_names_the_link_too(tmp_path, command):
    run(["commtrace", *command, saved(hung(ring={(1, 2): LOST_ON_RDMA}), tmp_path), "-o", tmp_path / "copy.msgpack"])
    assert ways(check(tmp_path / "copy.msgpack")["findings"][0]) == [(1, 2, "path")]


@pytest.mark.parametrize(
    ("name", "culprits", "links"),
    [
        *((f"cut.{kind}", [1, 2], [(1, 2, "path")]) for kind in ("all_reduce", "small", "ring")),
        ("cut.all_to_all", [1, 2], [(1, 2, "path"), (2, 1, "path")]),
        *((name, [2], [(1, 2, "path"), (2, 3, "path")]) for name in ("cut_off", "nic_down")),
        ("stuck_gpu", [2], [(1, 2, "receiver"), (2, 3, "sender")]),
    ],
)
def test_real_counters_name_the_fault(name, culprits, links):
    finding = check(STORED / f"{name}.msgpack", "--hang-timeout", 6)["findings"][0]
    assert (finding["kind"], finding["culprits"], ways(finding)) == ("unexplained_hang", culprits, links)


def hang_of(ranks, folder):
    """The first finding, once the live job has an error and its counters have been written."""

    def error():
        result = run(["commtrace", "check", folder / "shards", "--json", "--hang-timeout", 6], status=None)
        return result.returncode == 3 and json.loads(result.stdout)["findings"][0]

    finding = ranks[0].until(error, 60)
    run(["commtrace", "merge", folder / "shards", "-o", folder / "trace.msgpack"])
    return finding


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_a_host_whose_interface_goes_down_is_named(tmp_path, backend):
    with linked_job(tmp_path / "shards", "all_reduce", backend, 10_000) as (allocation, ranks):
        run(allocation.hosts[2].runs("ip", "link", "set", "eth0", "down"))
        finding = hang_of(ranks, tmp_path)
    assert (finding["kind"], finding["culprits"], finding["fault_in"]) == ("unexplained_hang", [2], "host")
    assert "eth0 on host2 is down" in finding["details"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["all_reduce", "small", "ring", "all_to_all"])
def test_a_link_that_is_cut_is_named(tmp_path, kind):
    with linked_job(tmp_path / "shards", kind, "nccl", 10_000) as (allocation, ranks), allocation.cut(1, 2):
        finding = hang_of(ranks, tmp_path)
    assert finding["culprits"] == [1, 2]
    assert {(1, 2, "path"), (2, 1, "path")} >= set(ways(finding)) != set()


@pytest.mark.gpu
def test_a_host_that_is_cut_off_in_silence_is_named(tmp_path):
    with contextlib.ExitStack() as stack:
        allocation, ranks = stack.enter_context(linked_job(tmp_path / "shards", "all_reduce", "nccl", 10_000))
        for other in (0, 1, 3):
            stack.enter_context(allocation.cut(2, other))
        finding = hang_of(ranks, tmp_path)
    assert 2 in finding["culprits"]
    assert ways(finding) != []
    assert all(2 in way[:2] for way in ways(finding))


@pytest.mark.gpu
def test_a_gpu_that_never_gets_to_the_op_is_not_taken_for_a_link(tmp_path):
    with linked_job(tmp_path / "shards", "all_reduce", "nccl", 10, "--stuck-gpu", 2) as (_, ranks):
        finding = hang_of(ranks, tmp_path)
    assert finding["culprits"] == [2]
    assert {at for *_, at in ways(finding)} == {"receiver", "sender"}
