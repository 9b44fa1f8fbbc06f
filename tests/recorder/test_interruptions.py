"""What a job's signal handler raises reaches the job, wherever in the recorder it happens to run."""

import json

import pytest

import commtrace
from support import python, run
from traces import site_of

UNHARMED = {"caught": True, "recording": True}


@pytest.fixture
def interrupt(tmp_path, hook):
    def run_case(case, handler="ctrl_c"):
        result = run(python("interrupted.py", case, handler), {"COMMTRACE_DIR": tmp_path, "COMMTRACE_HOOK": hook})
        return json.loads(result.stdout), [line for line in result.stderr.splitlines() if "commtrace:" in line]

    return run_case


def only_rank(folder):
    (rank,) = commtrace.load(folder).ranks
    return rank


def test_ctrl_c_in_a_backward_pass(interrupt, tmp_path, hook):
    assert interrupt("in_backward") == ({"backward": UNHARMED}, [])
    rank = only_rank(tmp_path)
    assert (rank.end.state, rank.events("note")) == ("finished", [])
    if hook == "native":
        buckets = [op.key for op in rank.ops if op.kind == "all_reduce"]
        assert len(buckets) == 2
        assert set(buckets) <= {wait.key for wait in rank.waits}


@pytest.mark.parametrize(("case", "handler"), [("at_first_op", "raises"), ("in_a_thread", "exit")])
def test_an_op_on_a_group_that_is_not_yet_known(interrupt, tmp_path, hook, case, handler):
    assert interrupt(case, handler) == ({"first op": UNHARMED}, [])
    # The portable hook's exception comes before the op is issued.
    assert [op.in_count for op in only_rank(tmp_path).ops] == ([1, 2] if hook == "native" else [2])


@pytest.mark.parametrize(
    "handler",
    [
        "ctrl_c",
        "raises",
        *(pytest.param(name, marks=pytest.mark.long) for name in ("exit", "raises_once", "partial", "object")),
    ],
)
def test_anywhere_in_training(interrupt, tmp_path, handler):
    outcomes, warnings = interrupt("anywhere_in_training", handler)
    assert len(outcomes) > 50
    assert ({site: it for site, it in outcomes.items() if it != UNHARMED}, warnings) == ({}, [])
    rank = max((commtrace.load(shard).ranks[0] for shard in tmp_path.glob("*.shard")), key=lambda it: len(it.ops))
    assert rank.events("note") == []
    last = rank.ops[-1]
    assert last.site.endswith(site_of("interrupted.py", "# the last pass"))
    assert last.key in {wait.key for wait in rank.waits}


@pytest.mark.long
def test_anywhere_in_start_up(interrupt):
    outcomes, warnings = interrupt("anywhere_in_start_up", "raises")
    assert [site for site, it in outcomes.items() if not it["caught"]] == []
    unrecorded = [site for site, it in outcomes.items() if not it["recording"]]
    assert 0 < len(unrecorded) < len(outcomes)
    assert len(warnings) == len(unrecorded)
    assert all("a signal handler raised" in warning for warning in warnings)
