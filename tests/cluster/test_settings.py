"""What chooses and tunes the network is recorded, and a replay applies it or says that it does not."""

import json
import os

import pytest

from diagnoses import forked
from programs import Program, records
from support import run

NETWORK = {
    "NCCL_IB_HCA": "=mlx5_0,mlx5_1",
    "NCCL_IB_GID_INDEX": "3",
    "NCCL_SOCKET_IFNAME": "eth7",
    "NCCL_NET_PLUGIN": "ofi",
    "NCCL_TUNER_PLUGIN": "/opt/tuner.so",
    "NCCL_TOPO_FILE": "/opt/topology.xml",
    "NCCL_IB_ROCE_VERSION_NUM": "2",
    "FI_PROVIDER": "efa",
    "FI_EFA_USE_DEVICE_RDMA": "1",
    "FI_CXI_RX_MATCH_MODE": "hybrid",
    "OFI_NCCL_PROTOCOL": "RDMA",
    "NVSHMEM_HCA_LIST": "mlx5_2",
    "UCX_TLS": "rc",
}
TUNING = {
    "NCCL_IB_TC": "106",
    "NCCL_IB_SL": "1",
    "NCCL_PAT_ENABLE": "0",
    "NCCL_CHUNK_SIZE": "131072",
    "NCCL_CTA_POLICY": "EFFICIENCY|ZERO",
}
SECRETS = {"FI_CXI_COLL_MCAST_TOKEN": "hunter2a", "NVSHMEM_BOOTSTRAP_UID_SESSION_ID": "hunter2b", "FI_MINE": "hunter2c"}


def job(settings, **group):
    program = Program(1, **group)
    program.add("process", rank=0, host="node7", settings=settings)
    program.wait(0, program.op(0, "all_reduce", 8, is_async=True))
    return program


def differences(result):
    return {it["what"]: (it["recorded"], it["replayed"]) for it in result["differences"] if it["what"].isupper()}


def applied(calls):
    return dict(call["variable"].split("=", 1) for call in calls("getenv"))


def test_a_job_keeps_its_network_and_its_nccl_conf_and_no_secret(tmp_path):
    lines = ["# NCCL_PROTO=LL", "NCCL_ALGO=Ring\r", "NCCL_IB_SL=7", "NCCL_ALGO=Tree", "NCCL_SOCKET_MAGIC=hunter2d"]
    lines += ["export NCCL_BUFFSIZE=1", "NCCL_NTHREADS = 64", "PASSWORD=hunter2e", "NCCL_MAX_CTAS=4"]
    (tmp_path / ".nccl.conf").write_text("\n".join(lines))
    (script := tmp_path / "job.py").write_text(
        "import torch.distributed as d\nd.init_process_group('gloo')\nd.barrier()\nd.destroy_process_group()\n"
    )
    env = NETWORK | TUNING | SECRETS | {"HOME": tmp_path, "COMMTRACE_DIR": tmp_path / "shards"}
    run(forked(script, ranks=1), env)
    settings = records(tmp_path / "shards", "process")[-1]["settings"]
    withheld = dict.fromkeys([*SECRETS, "NCCL_SOCKET_MAGIC"], "<withheld>")
    expected = NETWORK | TUNING | withheld | {"NCCL_ALGO": "Ring", "NCCL_MAX_CTAS": "4"}
    assert {name: settings.get(name) for name in expected} == expected
    assert not [
        name for name in settings if name.strip().endswith(("NCCL_PROTO", "BUFFSIZE", "NCCL_NTHREADS", "PASSWORD"))
    ]
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "shards").glob("*.shard"))


def test_redaction_keeps_the_tuning_and_drops_the_network(tmp_path):
    command = ["commtrace", "export", job(NETWORK | TUNING).save(tmp_path), "--redact", "--format", "jsonl", "-o", "-"]
    lines = map(json.loads, run(command).stdout.splitlines())
    assert [line["settings"] for line in lines if line["event"] == "process"] == [TUNING]


def test_tuning_applies_and_the_rest_is_listed(replay):
    result, _, calls = replay(job(NETWORK | TUNING | {"NCCL_DEBUG": "INFO", "NCCL_FASTRAK_NUM_FLOWS": "2"}))
    assert applied(calls) == TUNING | {"NCCL_SOCKET_IFNAME": "lo"}
    missing = {name: (value, None) for name, value in NETWORK.items()}
    assert differences(result) == missing | {
        "NCCL_SOCKET_IFNAME": ("eth7", "lo"),
        "NCCL_FASTRAK_NUM_FLOWS": ("<withheld>", None),
    }


def test_the_same_network_is_no_difference(replay):
    assert differences(replay(job(NETWORK), **NETWORK)[0]) == {}


def test_the_replays_own_nccl_conf_counts_and_yields_to_the_jobs_tuning(replay, tmp_path):
    (conf := tmp_path / "site.conf").write_text("NCCL_IB_HCA=mlx5_9\nNCCL_ALGO=Tree\nNCCL_PROTO=LL\n")
    (tmp_path / ".nccl.conf").write_text("NCCL_BUFFSIZE=1\n")
    result, *_ = replay(job({"NCCL_ALGO": "Ring", "NCCL_IB_HCA": "mlx5_0"}), NCCL_CONF_FILE=conf)
    assert differences(result) == {"NCCL_IB_HCA": ("mlx5_0", "mlx5_9"), "NCCL_PROTO": (None, "LL")}


def test_an_nccl_conf_that_is_a_pipe_is_not_waited_for(replay, tmp_path):
    os.mkfifo(tmp_path / ".nccl.conf")
    assert replay(job({}))[0]["status"] == "completed"


def test_two_replays_on_other_networks_differ(replay, tmp_path):
    for name in ("efa", "tcp"):
        replay(job({}), "-o", tmp_path / f"{name}.msgpack", FI_PROVIDER=name)
    command = ["commtrace", "compare", tmp_path / "efa.msgpack", tmp_path / "tcp.msgpack", "--json"]
    assert json.loads(run(command, status=None).stdout)["differences"] == [
        {"what": "FI_PROVIDER", "base": "efa", "new": "tcp"}
    ]


@pytest.mark.parametrize(("value", "priorities"), [("1", [-100]), ("True", [-100]), ("0", [])])
def test_torchs_switch_gives_every_group_high_priority(replay, value, priorities):
    *_, calls = replay(job({"TORCH_NCCL_HIGH_PRIORITY": value}))
    assert [call["priority"] for call in calls("cuStreamCreateWithPriority")] == priorities
