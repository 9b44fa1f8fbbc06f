"""What would spoil a replay's times on a real host: GPU clocks that drift, and too few cores."""

import json
import os
import statistics

import pytest

from programs import Program, records
from support import run

MS = 1_000_000
ONE_CORE = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]


@pytest.mark.parametrize("ppm", [20_000, -20_000])
def test_a_gpu_whose_clock_drifts_stays_with_the_others(replay, tmp_path, ppm):
    """By its end, the second GPU's clock is 40 ms off. On the stand-in, an op is over as soon as it is called."""
    program, saved = Program(2), tmp_path / "run.msgpack"
    for step in range(100):
        program.everywhere("all_reduce", 8, t_ns=step * 20 * MS)
    replay(program, "-o", saved, "--time-every-op", STAND_IN_DRIFT_PPM=ppm)
    ops, done = ([it for it in records(saved, event) if it["rank"] == 1][-30:] for event in ("op", "done"))
    assert ops[-1]["t_ns"] - ops[0]["t_ns"] > 400 * MS
    assert abs(statistics.median(end["done_ns"] - op["t_ns"] for op, end in zip(ops, done, strict=True))) < 10 * MS


def ranks(count):
    program = Program(count)
    program.everywhere("all_reduce", 8)
    return program


def test_ranks_that_outnumber_cores_are_told_of(replay, tmp_path):
    saved = tmp_path / "run.msgpack"
    _, stderr, _ = replay(ranks(2), "-o", saved, under=ONE_CORE)
    assert "2 ranks share 1 core on " in stderr
    compared = run(["commtrace", "compare", saved, saved, "--strict", "--json"], status=1)
    assert "more ranks than CPU cores" in " ".join(json.loads(compared.stdout)["strict_failures"])


def test_strict_fails_them_and_does_not_begin_a_soak(replay):
    assert "more ranks than CPU cores" in replay(ranks(2), "--strict", under=ONE_CORE, status=1)[0]["error"]
    _, stderr, calls = replay(ranks(2), "--strict", "--soak", "1h", under=ONE_CORE, status=1)
    assert ("2 ranks share 1 core" in stderr, calls("created")) == (True, [])


def test_a_core_for_each_rank_is_enough(replay, tmp_path):
    assert "core" not in replay(ranks(1), "--strict", under=ONE_CORE)[1]
    run([*ONE_CORE, "replay", ranks(2).save(tmp_path), "--backend", "cpu", "--strict"])
