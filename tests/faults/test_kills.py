"""SIGKILL at 500 seeded random points loses no op that the rank had entered."""

import json

import pytest

import commtrace
from support import python, run
from traces import hook_of, open_calls, site_of, unmatched_waits

VICTIMS = 250
SITE = site_of("victims.py", "dist.all_gather_into_tensor")


@pytest.mark.long
@pytest.mark.parametrize(("hook", "seed"), [("native", 1), ("portable", 2)])
def test_every_op_that_was_entered_is_in_the_shard(tmp_path, hook, seed):
    result = run(python("victims.py", seed, VICTIMS), {"COMMTRACE_DIR": tmp_path, "COMMTRACE_HOOK": hook}, timeout=900)
    outcomes, killed_in_call = json.loads(result.stdout), 0
    assert len(outcomes) == VICTIMS
    for pid, arrived, begun in outcomes:
        (shard,) = tmp_path.glob(f"*-pid{pid}.shard")
        trace = commtrace.load(shard)
        (rank,) = trace.ranks
        assert begun - 1 <= arrived <= len(rank.ops) <= begun, shard
        assert [(op.key.seq, op.kind, op.in_count, op.is_async, op.site) for op in rank.ops] == [
            (number, "all_gather", number, number % 3 == 0, SITE) for number in range(1, len(rank.ops) + 1)
        ]
        for op in rank.ops:
            assert any(frame.file.endswith(f"folder/{op.key.seq // 2}.py") for frame in op.stack)
        assert (hook_of(rank), rank.end.state, trace.warnings, unmatched_waits(rank)) == (hook, "died", [], [])
        killed_in_call += bool(open_calls(rank))
        shard.unlink()
    assert 0 < killed_in_call < VICTIMS
