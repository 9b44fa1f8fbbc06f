"""What becomes of jobs that split, shrink and reconfigure their groups, on torch's own NCCL backend."""

import pytest

import stand_in
from diagnoses import check, marked_site, verdicts
from oracle.test_replay import HAS_NCCL2, ON_NCCL2, assert_replays_alike
from programs import records, replay
from support import run

EAGER, HUNG = ["--backend", "nccl", "--eager"], {"options": ["--hang-timeout", 4], "status": 3}


def assert_hangs_again(trace):
    env = stand_in.with_data() | {"STAND_IN_GPUS": "abcd"}
    again = trace.with_name("again.msgpack")
    run(["replay", trace, "--backend", "nccl", "--hang-timeout", 2, "-o", again], env, status=3)
    assert verdicts(again) == verdicts(trace)


@pytest.mark.parametrize(
    ("job", "name", "culprits"),
    [
        ("harder_faults.py", "eager_subgroup", [3]),
        ("creations.py", "members_only", [2, 3]),
        ("creations.py", "skips_split_group", [3]),
    ],
)
def test_those_who_stay_away_from_a_split_are_blamed(record, job, name, culprits):
    trace, _ = record(job, name, *EAGER, **HUNG)
    assert verdicts(trace) == [("group_mismatch", "error", culprits)]
    assert check(trace)["findings"][0]["site"] == marked_site(job, name)
    assert_hangs_again(trace)


def test_without_a_device_it_is_a_split_only_on_nccl2(record):
    trace, _ = record("creations.py", "members_only", "--backend", "nccl", **HUNG if HAS_NCCL2 else {})
    assert verdicts(trace) == [("group_mismatch", "error", [2, 3])] * HAS_NCCL2


@pytest.mark.parametrize("name", ["local_groups", "gloo_pairs"])
def test_splits_that_line_up_by_their_order_alone_are_healthy(record, name):
    trace, _ = record("creations.py", name, *EAGER)
    assert verdicts(trace) == []
    assert replay(trace, "cpu")["ops_skipped"] == 0


def test_each_ranks_own_group_is_a_colour_of_one_split(record):
    assert_replays_alike(*record("creations.py", "local_groups", *EAGER))


def test_the_older_backend_splits_for_a_gloo_group_outside_it(record):
    trace, _ = record("creations.py", "gloo_subgroup", *EAGER, **{} if HAS_NCCL2 else HUNG)
    assert verdicts(trace) == [("group_mismatch", "error", [2, 3])] * (not HAS_NCCL2)


@ON_NCCL2
def test_a_first_batch_among_some_ranks_is_healthy_on_nccl2(record):
    assert_replays_alike(*record("faults.py", "batch_before_init", "--backend", "nccl"))


def groups_in_use(trace):
    used = {op["key"][2] for op in records(trace, "op")}
    return [group["ranks"] for group in records(trace, "group") if group["pg_id"] in used]


def test_ranks_keep_their_numbers_when_the_default_group_shrinks(record):
    trace, _ = record("creations.py", "shrinks", *EAGER, "--fixed")
    assert groups_in_use(trace) == [[0, 1, 2, 3], [0, 2, 3], [2, 3]]
    assert verdicts(trace) == []
    assert replay(trace, "cpu", "--verify")["ops_skipped"] == 0


@ON_NCCL2
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_reconfigured_group_has_its_new_members_in_their_order(record, backend):
    trace, _ = record("creations.py", "reconfigures", "--backend", backend, "--fixed")
    assert groups_in_use(trace) == [[3, 2, 1, 0], [1, 2, 3]]
    assert [op["root"] for op in records(trace, "op") if op["rank"] == 2 and op["kind"] == "broadcast"] == [3, 1]
    assert verdicts(trace) == []


@pytest.mark.parametrize(("name", "culprit"), [("shrinks", 3), pytest.param("reconfigures", 2, marks=ON_NCCL2)])
def test_a_hang_in_a_change_of_members_names_the_rank_that_never_came(record, name, culprit):
    trace, _ = record("creations.py", name, *EAGER, **HUNG)
    assert verdicts(trace) == [("rank_stalled", "error", [culprit])]
    assert check(trace)["findings"][0]["site"] == marked_site("creations.py", name)
