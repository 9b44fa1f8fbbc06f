"""`replay --backend sim`, on runs and networks whose every time is known."""

import gzip

import pytest

from corpus.jobs import all_jobs
from programs import Program, replay, show
from runs import MIB, MS, Call, compare, gpu_run, steady, two_stages
from support import run

TINY = Call("train.py:30", mib=0, compute_ms=0, transfer_ms=2)


def step_ms(trace, *options):
    return replay(trace, "sim", *options)["mean_step_ms"]


def log(ranks, nodes, *, gb_per_s=10, latency_us=20, test="all_reduce", named=False, prefix=""):
    """As nccl-tests print it. The time is the latency and the bus bytes at the rate."""
    factor = {"all_reduce": 2 * (ranks - 1) / ranks, "sendrecv": 1}.get(test, (ranks - 1) / ranks)
    lines = [f"# Collective test starting: {test}_perf"] * named + ["# nThread 1 nGpus 1", "# Using devices"]
    lines += [f"#  Rank {it} Group  0 Pid 9 on  n{it * nodes // ranks} device  0 [0x07] H100" for it in range(ranks)]
    lines += ["#  size count type redop root time algbw busbw #wrong time algbw busbw #wrong", "#  (B) (elements)"]
    for size in (8 << 3 * power for power in range(10)):
        us = latency_us + size * factor / gb_per_s / 1e3
        half = f"{us:.2f} {size / us / 1e3:.2f} {size * factor / us / 1e3:.2f} 0"
        lines.append(f"  {size} {size // 4} float {'sum' if 'reduce' in test else 'none'} -1 {half} {half}")
    return "".join(f"{prefix}{line}\n" for line in lines)


def network(folder, **logs):
    (folder := folder / "logs").mkdir()
    for name, text in logs.items():
        (folder / f"{name}.log").write_text(text)
    return folder


def untimed(folder, ranks, kind="all_reduce", mib=100):
    program = Program(ranks)
    for _ in range(2):
        program.everywhere(kind, mib * MIB // 4 // (ranks if kind == "all_gather" else 1), mib * MIB // 4)
    return program.save(folder)


def op_us(trace, logs, *options):
    report = replay(trace, "sim", "--network", logs, *options)
    return report["op_table"][0]["median_us"], report["simulation"]["extrapolations"]


def test_it_writes_a_trace_that_is_like_the_jobs(tmp_path):
    trace, saved = steady(Call(late_ms={1: 5}), TINY).save(tmp_path), tmp_path / "run.msgpack"
    report = replay(trace, "sim", "-o", saved, "--repeat", 2)
    assert (report["backend"], report["ops_replayed"], report["waits_matched"]) == ("sim", 96, 96)
    assert (report["mean_step_ms"], show(saved)["mean_step_ms"]) == (pytest.approx(57), pytest.approx(57))
    assert compare(trace, saved, status=0)["verdict"] == "same"
    run(["commtrace", "dashboard", saved, "-o", tmp_path / "page.html"])


def test_bandwidth_scales_all_but_latency_and_compute_scales_the_gaps(tmp_path):
    trace = steady(Call(), TINY).save(tmp_path)
    assert step_ms(trace, "--bandwidth-scale", 0.25) == pytest.approx(40 + (2 + 8 * 4) + 2)
    assert step_ms(trace, "--bandwidth-scale", 4, "--compute-scale", 0.5) == pytest.approx(20 + (2 + 8 / 4) + 2)
    low, high = replay(trace, "sim", "--bandwidth-scale", 0.25)["simulation"]["mean_step_range_ms"]
    assert 70 < low < 76 < high < 82


def test_a_transfer_shows_once_it_outgrows_what_hides_it(tmp_path):
    trace = steady(Call(overlap_ms=5)).save(tmp_path)
    assert [step_ms(trace, "--bandwidth-scale", scale) for scale in (4, 2, 0.25)] == pytest.approx([45, 45, 80])


@pytest.mark.parametrize(
    "shape",
    [{"is_eager": is_eager, **more} for is_eager in (True, False) for more in ({}, {"skew_ms": -37}, {"parts": 2})]
    + [{"compute_ms": (30, 10)}],
    ids=str,
)
@pytest.mark.parametrize("scale", [0.1, 0.25, 4])
def test_a_message_that_was_left_in_a_buffer_takes_what_it_would_there(tmp_path, shape, scale):
    trace = two_stages(12, **shape).save(tmp_path)
    there = two_stages(12 / scale, **shape).save(tmp_path, "there.jsonl")
    real_ms = show(there, "--steps", "1..")["mean_step_ms"]
    assert step_ms(trace, "--bandwidth-scale", scale, "--warmup", 1) == pytest.approx(real_ms)


def test_a_message_that_kept_its_receiver_waiting_hides_on_a_faster_link(tmp_path):
    slow, fast = (two_stages(ms).save(tmp_path, f"{ms}.jsonl") for ms in (48, 12))
    assert step_ms(slow, "--bandwidth-scale", 4) == pytest.approx(step_ms(fast))
    assert step_ms(fast, "--network", slow) == pytest.approx(step_ms(slow))


def test_overhead_is_no_bandwidth_though_no_tiny_op_shows_it(tmp_path):
    trace = steady(Call(mib=1000, transfer_ms=100), Call("a.py:2", mib=1, compute_ms=0, transfer_ms=5)).save(tmp_path)
    assert step_ms(trace, "--bandwidth-scale", 0.25) == pytest.approx(40 + 400 + 5.3, abs=0.4)


@pytest.mark.parametrize(("usual_ms", "more_ms"), [(2.5, 0), (5, 3 * (5 - 2))])
def test_a_delay_of_a_few_ops_is_no_bandwidth(tmp_path, usual_ms, more_ms):
    trace = gpu_run([[Call(transfer_ms=50 if step % 4 == 3 else usual_ms), TINY] for step in range(13)]).save(tmp_path)
    assert step_ms(trace, "--bandwidth-scale", 0.25) - step_ms(trace) == pytest.approx(more_ms, rel=0.1)


def test_turns_on_a_shared_gpu_are_no_bandwidth(tmp_path):
    report = replay(steady(Call(transfer_ms=4.5), gpus=1).save(tmp_path), "sim", "--bandwidth-scale", 0.25)
    assert report["mean_step_ms"] == pytest.approx(44.5)
    assert "a shared GPU's turns" in report["simulation"]["extrapolations"][0]
    trace = steady(Call(transfer_ms=40), Call("a.py:2", mib=0, compute_ms=0, transfer_ms=4.5), gpus=1).save(tmp_path)
    assert step_ms(trace, "--bandwidth-scale", 4) == pytest.approx(40 + 10 + 4.5, abs=0.5)


def test_two_arms(tmp_path):
    report = replay(steady(Call()).save(tmp_path), "sim", "--versus", "--bandwidth-scale 0.5", "--pairs", 2, status=4)
    assert report["step_change"] == pytest.approx(0.2)


def test_more_ranks_put_more_bytes_on_a_link(tmp_path):
    report = replay(steady(Call()).save(tmp_path), "sim", "--ranks", 8)
    assert (report["world_size"], report["mean_step_ms"]) == (8, pytest.approx(40 + 10 * 1.75))
    assert report["simulation"]["extrapolated"]


def test_what_two_gloo_ranks_lose_on_their_one_socket_more_ranks_do_not(tmp_path):
    program, now = Program(2, backend="gloo"), [MS, MS]
    for _ in range(12):
        ready = [t_ns + 40 * MS for t_ns in now]
        now = [max(ready) + 30 * MS, max(ready) + 20 * MS]
        for rank in program.ranks:
            program.op(rank, "all_reduce", MIB, t_ns=ready[rank], site="train.py:10")
            program.add("return", rank=rank, t_ns=now[rank])
            program.add("step", rank=rank, t_ns=now[rank])
    times = [step_ms(program.save(tmp_path), "--warmup", 1, *more) for more in ([], ["--ranks", 4])]
    assert times == pytest.approx([40 + 30, 40 + 20 * 1.5])


def test_a_network_is_interpolated_and_tells_a_node_from_many(tmp_path):
    logs = network(tmp_path, a=log(8, 1, gb_per_s=200), b=log(16, 2), c=log(64, 8, latency_us=60))
    wire_us = 100 * MIB * 2 / 1e3
    assert op_us(untimed(tmp_path, 8), logs) == (pytest.approx(20 + wire_us * 7 / 8 / 200, rel=1e-3), [])
    assert op_us(untimed(tmp_path, 32), logs) == (pytest.approx(40 + wire_us * 31 / 32 / 10, rel=1e-3), [])
    time_us, reasons = op_us(untimed(tmp_path, 256, "all_gather"), logs)
    assert time_us == pytest.approx(100 + wire_us / 2 * 255 / 256 / 10, rel=1e-3)
    assert reasons == ["all_gather is worked out from all_reduce", "ops of 256 ranks are worked out from those of 64"]


def test_recorded_hosts_hold_unless_the_ranks_change(tmp_path):
    logs, trace = network(tmp_path, a=log(2, 1, gb_per_s=200), b=log(4, 2)), steady(Call(), ranks=4).save(tmp_path)
    assert [replay(trace, "sim", "--network", logs, *more)["hosts"] for more in ([], ["--ranks", 8])] == [1, 4]


@pytest.mark.parametrize(("second", "share"), [([1, 3], 2), ([5, 7], 1)], ids=["same nodes", "other nodes"])
def test_ops_that_overlap_share_a_link(tmp_path, second, share):
    program = Program(8)
    for ranks in ([0, 2], second):
        group = program.group(ranks)
        for rank in ranks * 2:
            program.op(rank, "all_reduce", 25 * MIB, group=group)
    for rank in set(program.ranks) - {0, 2, *second}:
        program.add("end", rank=rank, state="finished")
    logs = network(tmp_path, a=log(2, 2, latency_us=0.01), b=log(4, 2, latency_us=0.01))
    time_us, _ = op_us(program.save(tmp_path), logs, "--missing-ranks", "absent")
    assert time_us == pytest.approx(share * 100 * MIB / 10e3, rel=1e-3)


def test_a_trace_can_be_the_network(tmp_path):
    cluster = steady(Call(transfer_ms=30)).save(tmp_path, "cluster.jsonl")
    assert step_ms(steady(Call(mib=2)).save(tmp_path), "--network", cluster) == pytest.approx(55)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: log(4, 2, prefix="[1,0]<stdout>:").encode(),
        lambda text: log(4, 2, prefix="2027-01-01T10:00:00Z 0: ").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n  8 ", "\nn0:9:9 [0] NCCL INFO Connected all rings\n  8 ").encode(),
        lambda text: (log(4, 2, test="all_gather", named=True, gb_per_s=1) + text).encode(),
        lambda text: text[:-30].encode(),
    ],
    ids=["mpirun", "timestamps", "windows", "gzip", "debug lines", "two runs", "cut off"],
)
def test_a_log_as_people_keep_it(tmp_path, save):
    (tmp_path / "log").write_bytes(save(log(4, 2)))
    assert op_us(untimed(tmp_path, 4), tmp_path / "log")[0] == pytest.approx(20 + 150 * MIB / 10e3, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (log(4, 2, test="all_gather"), "does not say which test it is from"),
        (log(4, 2).partition("H100\n#  size")[2], "lacks the lines under `Using devices`"),
        (log(8, 2).replace("Rank 7", "").replace("Rank 6", ""), "is part of that list missing"),
        (log(1, 1), "has no times of ops between ranks"),
        ("hello\n", "has no table of nccl-tests"),
    ],
)
def test_a_log_that_leaves_something_open_is_refused(tmp_path, text, words):
    command = ["replay", untimed(tmp_path, 4), "--network", network(tmp_path, run=text)]
    assert words in run(command, status=1).stderr


def test_a_files_name_can_say_which_test_it_is_from(tmp_path):
    logs = network(tmp_path, all_gather_4=log(4, 2, test="all_gather"))
    assert op_us(untimed(tmp_path, 4, "all_gather"), logs) == (pytest.approx(20 + 75 * MIB / 10e3, rel=1e-3), [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--backend", "sim"], "needs --network"),
        (["--backend", "sim", "--verify"], "moves no data"),
        (["--backend", "cpu", "--bandwidth-scale", "2"], "pass --backend sim"),
    ],
)
def test_what_cannot_be_simulated_is_refused(tmp_path, options, words):
    assert words in run(["replay", untimed(tmp_path, 2), *options], status=1).stderr


HUNG = [job for job in all_jobs() if job.script == "faults" and job.expected["seen"].get(job.backend) == "hangs"]


@pytest.mark.parametrize("job", [it for it in HUNG if "outside_ops" not in it.expected], ids=lambda job: job.id)
def test_a_job_that_hung_hangs_in_virtual_time(job):
    assert replay(job.trace, "sim", status=3)["status"] == "hung"


@pytest.mark.parametrize("job", [it for it in all_jobs() if it.script == "workloads"], ids=lambda job: job.id)
def test_a_healthy_job_completes(job):
    assert replay(job.trace, "sim")["ops_replayed"] == sum(sum(it["ops"].values()) for it in show(job.trace)["ranks"])
