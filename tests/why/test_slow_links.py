"""`why` names a link that is slow from the start, although all ops of its group are equally slow."""

import pytest

from linked_hosts import MIB, STORED, add_links, linked_job, place
from programs import why
from runs import MS, Call, steady
from support import TIMEOUT_S, run

STEPS, STEP_MS = 20, 120
NIC = {"name": "mlx5_0:1", "mbit_per_s": 400_000}
RING = [(0, 1), (1, 2), (2, 3), (3, 0)]


def ring(busy_ms, queued_ms=None, nics=None):
    """Steps with a transfer of 80 ms. `busy_ms` has the sender's and the receiver's time a step, if not 20 and 80."""
    program = steady(Call(transfer_ms=80), ranks=4, steps=STEPS)
    place(program)
    for steps in (0, STEPS):
        counts = {"bytes": steps * 6 * MIB, "posted": steps * 24, "done": steps * 24}
        times = {ends: [steps * ms * MS for ms in busy_ms.get(ends, (20, 80))] for ends in RING}
        t_ns = (1000 + steps * STEP_MS) * MS
        add_links(program, t_ns, {ends: [counts | {"busy_ns": ns} for ns in both] for ends, both in times.items()})
        for rank in program.ranks:
            queued_ns = queued_ms and steps * queued_ms[rank] * MS
            program.add("health", rank=rank, t_ns=t_ns, queued_ns=queued_ns, nics=[(nics or {}).get(rank, NIC)])
    return program


def slow(trace):
    return [it for it in why(trace)["causes"] if it["kind"] == "slow_transfers"]


def test_a_slow_link_has_both_its_ends_and_the_gain_of_its_like(tmp_path):
    (cause,) = slow(ring({(1, 2): (80, 80)}).save(tmp_path))
    assert (cause["hosts"], cause["site"]) == (["host1", "host2"], "train.py:10")
    assert cause["gain_ms"] == pytest.approx(60, abs=1)
    assert (
        "from rank 1 on host1 to rank 2 on host2 carries 78.6 MB/s while it is busy, and its like 314.6"
        in cause["message"]
    )


def test_senders_that_back_up_before_it_are_not_slow(tmp_path):
    (cause,) = slow(ring({(0, 1): (80, 20), (1, 2): (80, 80)}).save(tmp_path))
    assert cause["ranks"] == [1, 2]


@pytest.mark.parametrize(
    ("program", "host"),
    [
        (ring({(1, 2): (80, 80), (2, 3): (80, 80)}), "host2"),
        (ring({}, queued_ms=[20, 80, 20, 20]), "host1"),
        (ring({(1, 2): (80, 80)}, nics={2: NIC | {"mbit_per_s": 100_000}}), "host2"),
        (ring({(1, 2): (80, 80)}, nics={1: NIC | {"errors": 900}}), "host1"),
    ],
    ids=["both ways", "its queue", "its rate", "its errors"],
)
def test_other_evidence_tells_which_end(tmp_path, program, host):
    (cause,) = slow(program.save(tmp_path))
    assert (cause["hosts"], cause["gain_ms"]) == ([host], pytest.approx(60, abs=1))


@pytest.mark.parametrize(
    "program", [ring({}), ring({(1, 2): (70, 80)}, queued_ms=[75] * 4)], ids=["equal", "unequal socket buffers"]
)
def test_equal_links_are_no_cause(tmp_path, program):
    assert slow(program.save(tmp_path)) == []


@pytest.mark.parametrize("kind", ["all_reduce", "ring", "all_to_all"])
def test_real_counters_give_the_host_and_what_its_mending_wins(kind):
    limited, equal = (STORED / f"{mbit}mbit.{kind}.msgpack" for mbit in (100, 400))
    (cause,) = slow(limited)
    assert cause["hosts"] == ["host2"]
    assert cause["gain_ms"] == pytest.approx(why(limited)["mean_step_ms"] - why(equal)["mean_step_ms"], rel=0.15)
    assert not any(cause["hosts"] for cause in slow(equal))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["all_reduce", "ring", "all_to_all"])
@pytest.mark.parametrize("mbit", [100, 400])
def test_a_host_whose_link_has_a_quarter_of_the_rate_is_named(tmp_path, kind, mbit):
    with linked_job(tmp_path / "shards", kind, "nccl", 20, mbits=(400, 400, mbit, 400)) as (_, ranks):
        assert [rank.process.wait(TIMEOUT_S) for rank in ranks] == [0] * 4
    run(["commtrace", "merge", tmp_path / "shards", "-o", tmp_path / "trace.msgpack"])
    named = [cause["hosts"] for cause in slow(tmp_path / "trace.msgpack") if cause["hosts"]]
    assert named == ([["host2"]] if mbit == 100 else [])
