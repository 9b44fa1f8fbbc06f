"""How often the verdict is right, over seeded runs whose true change is known. `pytest -s` prints the rates."""

import json
import math
import random
import statistics
import subprocess
from collections import Counter

import pytest

from programs import Program
from runs import MS
from support import environment

PAIRS, STEPS = 200, 50


def noisy_run(rng, pattern_ms, run_noise, correlation):
    """Steps that vary by 5% around the pattern at the run's own level, after a first one that is five times as slow."""
    program, level, drift = Program(1), 1 + rng.gauss(0, run_noise), rng.gauss(0, 1)
    now = 0
    program.add("step", rank=0, t_ns=now)
    for step, step_ms in enumerate(pattern_ms):
        drift = correlation * drift + math.sqrt(1 - correlation**2) * rng.gauss(0, 1)
        program.op(0, "all_reduce", 1024, t_ns=now + 1)
        now += round(step_ms * level * (1 + 0.05 * drift) * (5 if step == 0 else 1) * MS)
        program.add("step", rank=0, t_ns=now)
    return program


def trial(folder, slowdown, *, runs=1, run_noise=0.01, correlation=0.0, uneven=0.0):
    """The share of pairs that got each verdict, and under "covered" of those whose interval holds the truth.

    "reach" is how far the typical interval's longer side goes, in units of what the estimates' own spread calls for.
    """
    rng, seen = random.Random(f"{slowdown} {runs} {correlation}"), Counter()
    changes, sides = [], []
    for _ in range(PAIRS):
        command = ["commtrace", "compare", "--json"]
        for side, factor in [("base", 1), ("new", 1 + slowdown)]:
            pattern_ms = [100 * factor * (1 + uneven * math.sin(step * step)) for step in range(STEPS)]
            programs = [noisy_run(rng, pattern_ms, run_noise, correlation) for _ in range(runs)]
            command += [f"--{side}", *(it.save(folder, f"{side}{at}.jsonl") for at, it in enumerate(programs))]
        done = subprocess.run(command, env=environment(), capture_output=True, timeout=60)
        result = json.loads(done.stdout)
        assert done.returncode == (4 if result["verdict"] == "regression" else 0)
        low, high = result["interval"]
        seen.update({result["verdict"]: 1, "covered": low <= slowdown <= high})
        changes.append(result["step_change"])
        sides.append(max(changes[-1] - low, high - changes[-1]))
    reach = statistics.median(sides) / (1.96 * statistics.stdev(changes))
    shares = {what: count / PAIRS for what, count in sorted(seen.items())}
    print(f"{slowdown:.0%} slower:", *(f"{what} {share:.1%}," for what, share in shares.items()), f"reach {reach:.2f}")
    return Counter(shares | {"reach": reach})


def test_one_run_a_side(tmp_path):
    equal, slower = trial(tmp_path, 0), trial(tmp_path, 0.1)
    assert equal["regression"] <= 0.02
    assert equal["same"] >= 0.7
    assert slower["regression"] >= 0.95
    assert min(equal["covered"], slower["covered"]) >= 0.9
    assert max(equal["reach"], slower["reach"]) <= 1.3


@pytest.mark.parametrize(
    "noise",
    [{"correlation": 0.7}, {"runs": 3, "run_noise": 0.04}],
    ids=["steps that follow each other", "runs that differ by more than is assumed"],
)
def test_other_noise_widens_the_interval(tmp_path, noise):
    equal = trial(tmp_path, 0, **noise)
    assert equal["regression"] <= 0.05
    assert equal["covered"] >= 0.9
    # Student's t on the four degrees of freedom of six runs is 1.42 times as wide.
    assert equal["reach"] <= 1.8


def test_steps_of_uneven_length_hide_no_slowdown(tmp_path):
    slower = trial(tmp_path, 0.1, uneven=0.5)
    assert slower["regression"] >= 0.95
    assert slower["covered"] >= 0.9
    assert slower["reach"] <= 1.3
