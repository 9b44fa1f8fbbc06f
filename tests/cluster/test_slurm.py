"""The manual's recipes for Slurm, as they are printed, on a real Slurm. Its jobs have gloo, and a rank a node."""

import json
import re
from pathlib import Path

import pytest
import yaml

from cluster.slurm import CPUS, slurm
from diagnoses import check
from programs import Program, records
from stand_in import for_replay
from support import JOBS, run

MANUAL = (Path(__file__).parents[2] / "docs/clusters.md").read_text()
ENDED = ("COMPLETED", "FAILED", "CANCELLED")
TRAIN = """
import os, signal, socket, torch, torch.distributed as dist, commtrace
from common import start
if "RANK" not in os.environ:
    os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
start("gloo")
host = socket.gethostname()
print("cpus", os.environ["SLURM_CPUS_ON_NODE"], flush=True)
for step in range(6):
    if step == 3 and host in os.environ.get("FROZEN", "").split():
        os.kill(os.getpid(), signal.SIGSTOP)
    if step != 3 or os.environ.get("SKIPS") != host:
        dist.all_reduce(torch.ones(64))
    dist.broadcast(torch.ones(8), 0)
    commtrace.step()
dist.destroy_process_group()
"""


def blocks(heading, language):
    section = re.search(rf"^#+ {heading}\n(.*?)^##", MANUAL, re.M | re.S)[1]
    return re.findall(rf"^```{language}\n(.*?)^```", section, re.M | re.S)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    env = {"PYTHONPATH": JOBS, "GLOO_SOCKET_IFNAME": "eth0"}
    with slurm(4, tmp_path_factory.mktemp("slurm"), env) as made:
        yield made


@pytest.fixture
def submit(cluster, tmp_path):
    """Gives the job's number, what Slurm says of it at its end, and its log."""

    def submit(script, nodes=3, **env):
        (tmp_path / "train.py").write_text(TRAIN)
        (tmp_path / "job.sh").write_text(script)
        smaller = ["--nodes", nodes, "--gpus-per-node", 1]
        number = cluster.run("sbatch", "--parsable", *smaller, "job.sh", cwd=tmp_path, **env).strip()
        cluster.controller.until(lambda: cluster.job(number)["JobState"] in ENDED, timeout=600)
        return number, cluster.job(number), (tmp_path / f"slurm-{number}.out").read_text()

    return submit


def hosts_of(trace):
    return list({it["rank"]: it["host"] for it in records(trace, "process")}.values())


def test_srun_replays_on_two_nodes_whatever_rank_it_inherits(cluster, tmp_path):
    (line,) = re.findall(r"^srun .* replay trace.msgpack --rendezvous .*", MANUAL, re.M)
    program = Program(4)
    program.everywhere("all_reduce", 8)
    run(["commtrace", "import", program.save(tmp_path), "-o", tmp_path / "trace.msgpack"])
    env = for_replay() | {"STAND_IN_GPUS": "ab", "RANK": 0, "WORLD_SIZE": 32}
    env["LD_LIBRARY_PATH"] = f"{env['LD_LIBRARY_PATH']}:{cluster.env['LD_LIBRARY_PATH']}"
    result = json.loads(cluster.run(*line.replace("node0", "host0").split(), "--json", cwd=tmp_path, **env))
    assert (result["status"], result["backend"], result["hosts"]) == ("completed", "nccl", 2)


@pytest.mark.long
def test_srun_records_one_trace_over_the_nodes(cluster, tmp_path):
    (line,) = re.findall(r"^srun commtrace record .*", MANUAL, re.M)
    (tmp_path / "train.py").write_text(TRAIN)
    env = {"MASTER_ADDR": "host0", "MASTER_PORT": 29500}
    cluster.run(
        "salloc", "--nodes", 3, "--ntasks-per-node", 1, *line.replace("/shared/", "").split(), cwd=tmp_path, **env
    )
    assert hosts_of(tmp_path / "trace.msgpack") == ["host0", "host1", "host2"]
    assert check(tmp_path / "trace.msgpack")["findings"] == []


@pytest.mark.long
def test_find_slow_runs_under_srun(cluster, tmp_path):
    program = Program(4)
    for _ in range(4):
        program.everywhere("all_reduce", 1 << 16)
    command = ["srun", "--nodes", 4, "replay", program.save(tmp_path), "--find-slow", "--rendezvous", "host0:29600"]
    result = json.loads(cluster.run(*command, "--json", cwd=tmp_path))
    assert (result["slow_hosts"], result["slow_links"]) == ([], [])


@pytest.mark.long
def test_record_then_replay(submit, tmp_path):
    (script,) = blocks("Record, then replay", "sh")
    number, job, log = submit(script.replace(' -o "', ' --torch-backend gloo -o "'))
    assert (job["JobState"], re.findall(r"cpus (\d+)", log)) == ("COMPLETED", [str(CPUS)] * 3), log
    recorded, replayed = tmp_path / "traces" / number, tmp_path / f"traces/{number}.run.msgpack"
    assert hosts_of(replayed) == hosts_of(recorded) == ["host0", "host1", "host2"]
    assert len(records(replayed, "done")) == len(records(recorded, "op")) == 36


@pytest.fixture
def requeuing():
    (script,) = blocks("Requeue without the bad host", "sh")
    return script.replace("COMMTRACE_HANG_TIMEOUT=300", "COMMTRACE_HANG_TIMEOUT=20")


@pytest.mark.long
def test_a_job_is_requeued_without_each_host_that_froze(submit, requeuing, tmp_path):
    number, job, log = submit(requeuing, nodes=2, FROZEN="host0 host2")
    assert (job["JobState"], job["Restarts"], job["ExcNodeList"]) == ("COMPLETED", "2", "host0,host2"), log
    assert hosts_of(tmp_path / f"traces/{number}-2") == ["host1", "host3"]
    assert check(tmp_path / f"traces/{number}-2")["findings"] == []


@pytest.mark.long
def test_a_fault_in_the_code_costs_no_host(submit, requeuing):
    _, job, log = submit(requeuing, SKIPS="host1")
    assert (job["JobState"], job["Restarts"], job["ExcNodeList"]) == ("FAILED", "0", "(null)"), log
    assert "on rank 1" in log


def test_the_kubernetes_job_fits_its_service_and_its_command_parses():
    service, job = yaml.safe_load_all(blocks("Kubernetes", "yaml")[1])
    pod, name = job["spec"]["template"]["spec"], job["metadata"]["name"]
    command, env = pod["containers"][0]["command"], {it["name"]: it.get("value") for it in pod["containers"][0]["env"]}
    assert f"{name}-0.{pod['subdomain']}:29600" in command
    assert (service["metadata"]["name"], service["spec"]["selector"]) == (pod["subdomain"], {"job-name": name})
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == int(env["WORLD_SIZE"])
    assert "unexpected argument '--no-such-option'" in run([*command, "--no-such-option"], status=2).stderr
