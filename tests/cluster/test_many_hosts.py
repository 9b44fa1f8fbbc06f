"""A replay on hosts that know themselves as 127.0.1.1, as Debian's and Ubuntu's do."""

import contextlib
import json

import pytest

from cluster.slurm import name_as_debian_does
from hosts import hosts
from programs import Program, records
from stand_in import for_replay
from support import run, started


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    with hosts(3) as made:
        name_as_debian_does(made, tmp_path_factory.mktemp("names"))
        yield made


@pytest.fixture
def spread(three, tmp_path):
    """Starts a process for each entry of `on`, on that host, with `launcher`'s variables. Gives the result and run."""

    def spread(program, *options, on=(0, 1), gpus=("abcd", "efgh", "ijkl"), launcher=srun, under=()):
        saved, shared = tmp_path / "run.msgpack", for_replay()
        command = [*under, "env", "-u", "NCCL_SOCKET_IFNAME", "-u", "GLOO_SOCKET_IFNAME", "replay"]
        command += [program.save(tmp_path), "--rendezvous", "host0:29600", "--node-timeout", 30, "--json", "-o", saved]
        with contextlib.ExitStack() as stack:
            running = []
            for index, host in enumerate(on):
                env = shared | launcher(index, len(on)) | {"STAND_IN_GPUS": gpus[host]}
                running.append(stack.enter_context(started(three[host].runs(*command, *options), env)))
            assert [it.process.wait(200) for it in running] == [0] * len(on), [it.result().stderr for it in running]
            return json.loads(running[0].result().stdout), saved

    return spread


def srun(index, count):
    return {"SLURM_PROCID": index, "SLURM_STEP_NUM_TASKS": count, "SLURM_JOB_ID": 7}


def job(*places):
    """Each rank's host, and perhaps the index of its GPU and that one's letter."""
    program = Program(len(places))
    for rank, (host, *gpu) in enumerate(place.split() for place in places):
        program.add("process", rank=rank, host=host)
        if gpu:
            program.add("device", rank=rank, kind="cuda", index=int(gpu[0]), uuid=uuid(gpu[1]))
    program.everywhere("all_reduce", 8)
    return program


def uuid(letter):
    return f"GPU-{ord(letter):02x}000000-0000-0000-0000-000000000000"


def hosts_of(saved):
    return [int(it["host"][-1]) for it in records(saved, "process")]


def differences(result):
    return {it["what"]: (it["recorded"], it["replayed"]) for it in result["differences"]}


def test_the_others_reach_the_first_and_nccl_is_not_kept_to_loopback(spread):
    result, saved = spread(job("a", "a", "b", "b"), on=(0, 0, 1, 1))
    assert (result["status"], hosts_of(saved)) == ("completed", [0, 0, 1, 1])
    assert not any("NCCL_SOCKET_IFNAME" in it.get("settings", {}) for it in records(saved, "process"))


def test_processes_that_all_come_from_one_host_keep_to_loopback(spread):
    _, saved = spread(job("a", "a"), on=(0, 0))
    assert [it["settings"]["NCCL_SOCKET_IFNAME"] for it in records(saved, "process")] == ["lo", "lo"]


def test_gloo_finds_its_interface_and_a_cyclic_job_stays_so(spread):
    result, saved = spread(job("a", "b", "a"), "--torch-backend", "gloo", "--verify")
    assert (result["verified"], hosts_of(saved)) == (True, [0, 1, 0])


@pytest.mark.parametrize(
    ("recorded", "on", "expected"),
    [
        ("a b a b", (0, 1), [0, 1, 0, 1]),
        ("a a a b", (0, 1), [0, 0, 0, 1]),
        ("a a b b", (0, 1, 0, 1), [0, 0, 1, 1]),
        ("host0 host2 host1", (0, 1, 2), [0, 2, 1]),
        ("host1 host0 host2", (0, 1, 2), [0, 1, 2]),
        ("a b c d a b c d", (0, 1), [0, 0, 1, 1, 0, 0, 1, 1]),
    ],
)
def test_ranks_that_shared_a_host_do_again(spread, recorded, on, expected):
    result, saved = spread(job(*recorded.split()), on=on)
    assert (hosts_of(saved), "ranks by host" in differences(result)) == (expected, False)


def test_an_uneven_job_is_evened_out_rather_than_share_a_gpu_and_that_is_said(spread):
    result, saved = spread(job("a", "a", "a", "b"), gpus=("ab", "cd"))
    assert (hosts_of(saved), result["shared_gpus"]) == ([0, 0, 1, 1], False)
    assert differences(result)["ranks by host"] == ("0-2 | 3", "0-1 | 2-3")


def test_a_rescaled_job_takes_the_hosts_in_order(spread):
    assert hosts_of(spread(job("a", "b"), "--ranks", 4)[1]) == [0, 0, 1, 1]


def test_a_rank_gets_its_own_gpu_or_one_of_its_index(spread):
    _, saved = spread(job("a 0 d", "a 0 b", "b 3 x", "b 1 y"))
    assert [it["uuid"] for it in records(saved, "device")] == list(map(uuid, "dbhf"))


@pytest.mark.parametrize(
    "launcher",
    [
        lambda index, count: srun(index, count) | {"RANK": 0, "WORLD_SIZE": 16},
        lambda index, count: {"OMPI_COMM_WORLD_RANK": index, "OMPI_COMM_WORLD_SIZE": count, "RANK": 0, "WORLD_SIZE": 1},
        lambda index, count: {"PET_NODE_RANK": index, "PET_NNODES": count, "RANK": index, "WORLD_SIZE": 8 * count},
        lambda index, count: {"PET_NODE_RANK": index, "PET_NNODES": count},
    ],
    ids=["stale under srun", "stale under mpirun", "PyTorchJob", "TrainJob"],
)
def test_the_launchers_own_numbers_count(spread, launcher):
    assert hosts_of(spread(job("a", "b"), launcher=launcher)[1]) == [0, 1]


def test_a_rank_that_is_set_inside_a_task_counts(spread):
    """As by Ray, whose daemons srun has started."""
    inside = ["sh", "-c", 'RANK=$OWN WORLD_SIZE=2 "$@"; exit', "sh"]
    _, saved = spread(job("a", "b"), launcher=lambda index, _: srun(3, 4) | {"OWN": index}, under=inside)
    assert hosts_of(saved) == [0, 1]


def test_a_first_process_that_waits_in_vain_names_the_rendezvous(three, tmp_path):
    command = ["replay", job("a").save(tmp_path), "--rendezvous", "host0:29600", "--node-timeout", 0.2]
    assert "did not come to host0:29600" in run(three[0].runs(*command), srun(0, 2), status=1).stderr
