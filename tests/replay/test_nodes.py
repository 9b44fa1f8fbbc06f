"""A replay under a launcher, as two nodes on this machine. Without a GPU, the stand-in plays CUDA and NCCL."""

import contextlib
import json
import signal
import socket
import sys
from pathlib import Path

import pytest

from jobs.ports import reserve_port
from programs import Program, has_issued, records
from stand_in import NEVER_ENDS
from support import processes_using, run, started

REPLAY = Path(sys.executable).with_name("replay")


@pytest.fixture
def port():
    """A free port, with another after it."""
    return reserve_port(2)


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def hardware(request, stand_in, scratch):
    """An environment, and the options that go with it."""
    env = {"TMPDIR": scratch}
    return (env, ["--verify"]) if request.param == "gpu" else (env | stand_in, [])


@pytest.fixture
def trace(tmp_path):
    program = Program(4)
    across = [program.group([0, 2]), program.group([1, 3])]
    for rank in program.ranks:
        program.wait(rank, program.op(rank, "all_reduce", 5000, is_async=True))
        program.op(rank, "all_gather", 300, 600, group=across[rank % 2])
        program.wait(rank, program.op(rank, "send" if rank < 2 else "recv", 70, peer=rank ^ 2))
    return program.save(tmp_path)


@pytest.fixture
def endless(tmp_path):
    program = Program(4)
    program.everywhere("all_reduce", 8)
    program.everywhere("all_reduce", NEVER_ENDS)
    return program.save(tmp_path, "endless.jsonl")


@pytest.fixture
def node(stand_in, scratch, port):
    """Start one of two processes as srun would, each with GPUs and a TMPDIR of its own."""
    with contextlib.ExitStack() as stack:

        def start(index, *arguments, **env):
            (scratch / str(index)).mkdir(exist_ok=True)
            slurm = {"SLURM_PROCID": index, "SLURM_STEP_NUM_TASKS": 2, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0}
            own = {"STAND_IN_GPUS": ["ab", "cd"][index % 2], "TMPDIR": scratch / str(index)}
            command = ["replay", *arguments, "--rendezvous", f"127.0.0.1:{port}", "--json"]
            return stack.enter_context(started(command, stand_in | slurm | own | env))

        yield start


def ended(running, status):
    running.process.wait(60)
    result = running.result()
    assert result.returncode == status, result.stderr
    return result


def assert_whole(output, saved, options):
    result = json.loads(output)
    assert (result["status"], result["ops_replayed"], result["waits_matched"]) == ("completed", 12, 8)
    assert result["verified"] == bool(options)
    assert [line["state"] for line in records(saved, "end")] == ["finished"] * 4
    assert len(records(saved, "done")) == 12
    return result


def test_under_torchrun(trace, hardware, port, tmp_path):
    (env, options), saved = hardware, tmp_path / "run.msgpack"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2", "--no-python"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    command = [REPLAY, trace, "--backend", "nccl", "--json", "-o", saved, *options]
    with started([*launcher, "--node-rank=1", *command], env) as second:
        output = run([*launcher, "--node-rank=0", *command], env).stdout
        assert ended(second, 0).stdout == ""
    assert assert_whole(output, saved, options)["processes"] == 4


def test_under_mpirun(mpirun, trace, hardware, tmp_path):
    (env, options), saved = hardware, tmp_path / "run.msgpack"
    output = run([*mpirun, REPLAY, trace, "--backend", "nccl", "--json", "-o", saved, *options], env).stdout
    assert assert_whole(output, saved, options)["processes"] in (2, 3, 4)


def test_on_torch_each_node_has_a_python_of_its_own(trace, node, scratch, tmp_path):
    second = node(1, "no such file", "--python", sys.executable)
    first = node(0, trace, "--torch-backend", "gloo", "--verify", "-o", tmp_path / "run.msgpack")
    assert assert_whole(ended(first, 0).stdout, tmp_path / "run.msgpack", ["--verify"])["torch_backend"] == "gloo"
    ended(second, 0)
    assert processes_using(scratch / "0") + processes_using(scratch / "1") == []


def test_a_node_without_torch_is_named(trace, node):
    second, first = node(1, trace, "--python", "/bin/true"), node(0, trace, "--torch-backend", "gloo")
    assert "with ranks 2-3: the torch backend needs a Python with torch" in ended(first, 1).stderr
    ended(second, 1)


def test_only_the_first_reads_the_trace_and_all_share_nccls_ids(trace, node, calls, scratch, tmp_path):
    second, first = node(1, "no such file"), node(0, trace, "-o", tmp_path / "run.msgpack")
    result = assert_whole(ended(first, 0).stdout, tmp_path / "run.msgpack", [])
    assert (result["gpus"], result["shared_gpus"], ended(second, 0).stderr.count("error")) == (4, False, 0)
    members = {}
    for call in calls("created"):
        members.setdefault((call["comm"], call["size"]), []).append(call["rank"])
    assert sorted(map(sorted, members.values())) == [[0, 1]] * 4 + [[0, 1, 2, 3]]
    assert list(scratch.glob("*/*")) == []


def test_a_hang_is_diagnosed_over_both_nodes(endless, node):
    first, second = (node(index, endless, "--hang-timeout", 2) for index in (0, 1))
    result = json.loads(ended(first, 3).stdout)
    assert [(stuck["ranks"], stuck["key"]) for stuck in result["stuck"]] == [([0, 1, 2, 3], [2, False, 0])]
    assert "exit code 3" in ended(second, 3).stderr


def test_a_node_that_never_comes_is_named(trace, node):
    host = socket.gethostname()
    slurm = {"SLURM_STEP_NUM_TASKS": 3, "SLURM_STEP_TASKS_PER_NODE": "1(x3)", "SLURM_STEP_NODELIST": f"{host},gpu[09]"}
    for running in [node(index, trace, "--node-timeout", 3, **slurm) for index in (0, 1)]:
        assert "process 2, of node 2 (gpu09), did not come to 127.0.0.1" in ended(running, 1).stderr


def test_a_first_node_that_never_comes_is_named(trace, node, port):
    assert f"process 0 did not come to 127.0.0.1:{port}" in ended(node(1, trace, "--node-timeout", 0.5), 1).stderr


@pytest.mark.parametrize(
    ("how", "words"),
    [(signal.SIGKILL, "connection closed"), (signal.SIGSTOP, "nothing came"), (signal.SIGTERM, "told to stop")],
)
def test_a_node_that_dies_is_named(endless, node, scratch, how, words):
    first, second = (node(index, endless, "--node-timeout", 4) for index in (0, 1))
    second.until(lambda: has_issued("all_reduce", scratch / "1"))
    second.process.send_signal(how)
    result = json.loads(ended(first, 1).stdout)
    assert result["error"].startswith(f"process 1 on {socket.gethostname()}, with ranks 2-3: ")
    assert words in result["error"]
    assert processes_using(scratch / "0") == []


def test_the_others_do_not_outlive_the_first(endless, node, scratch):
    first, second = (node(index, endless) for index in (0, 1))
    second.until(lambda: has_issued("all_reduce", scratch / "1"))
    first.process.kill()
    assert "process 0, at 127.0.0.1" in ended(second, 1).stderr
    assert (processes_using(scratch / "1"), list((scratch / "1").iterdir())) == ([], [])


def test_every_node_hears_why_the_replay_could_not_start(trace, node):
    first, second = node(0, trace), node(1, trace, STAND_IN_GPUS="")
    for running in (first, second):
        assert f"process 1 on {socket.gethostname()} found an NVIDIA driver but no GPU" in ended(running, 1).stderr


def test_strangers_are_turned_away_and_hold_nobody_up(trace, node, port):
    def connect(host="127.0.0.1"):
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection((host, port), timeout=30)

    first = node(0, trace, COMMTRACE_TOKEN="secret")
    with first.until(connect), connect() as babbler:
        assert connect("127.0.0.2") is None
        babbler.sendall(b"x" * 64)
        assert len(babbler.makefile("rb").read()) == 48  # the greeting, and no more
        for token in ("wrong", ""):
            assert "has another secret" in ended(node(1, trace, COMMTRACE_TOKEN=token), 1).stderr
        ended(node(1, trace, COMMTRACE_TOKEN="secret\n"), 0)
    assert ended(first, 0).stderr.count("turned away a connection from 127.0.0.1") == 1


def test_without_a_token_another_jobs_process_is_turned_away(trace, node):
    first = node(0, trace)
    assert "has another secret" in ended(node(1, trace, SLURM_JOB_ID=8), 1).stderr
    ended(node(1, trace), 0)
    ended(first, 0)


def test_alone_ignores_the_launcher(trace, node):
    assert json.loads(ended(node(1, trace, "--alone"), 0).stdout)["gpus"] == 2


@pytest.mark.parametrize("address", ["node0", "node0:", ":29600", "node0:0", "node0:65536", "tcp://node0:29600"])
def test_a_bad_address_is_a_usage_error(trace, address):
    assert "node0:29600" in run(["replay", trace, "--rendezvous", address], status=2).stderr
