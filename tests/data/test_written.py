"""What `check` and `compare --data` make of values in traces that are written by hand."""

import json

import pytest

from diagnoses import check
from programs import Program
from support import run

PRIME = 0x9E3779B97F4C807


class Valued(Program):
    def all_reduce(self, inputs=None, outputs=None, site="train.py:1", **fields):
        """Each of the two maps ranks to what they have, where that is not the usual."""
        for rank, key in enumerate(self.everywhere("all_reduce", 4, site=site, **fields)):
            sides = {"input": {"hash": 1} | (inputs or {}).get(rank, {})}
            sides["output"] = {"hash": 2} | (outputs or {}).get(rank, {})
            self.add("data", rank=rank, key=key, **sides)

    def step(self, **update):
        for rank in self.ranks:
            if update:
                self.add("update", rank=rank, **update)
            self.add("step", rank=rank)

    def nan(self, rank, site="train.py:1"):
        self.all_reduce({rank: {"nan": 1}}, {it: {"nan": 1} for it in self.ranks}, site)


def findings(program, folder, *fields):
    return [
        [it.get(field) for field in ("kind", "culprits", *fields)] for it in check(program.save(folder))["findings"]
    ]


def test_two_ranks_that_differ_are_both_suspected(tmp_path):
    program = Valued(2)
    program.all_reduce(outputs={1: {"hash": 3}})
    assert findings(program, tmp_path, "confidence", "fault_in") == [["data_mismatch", [0, 1], "suspected", "host"]]


def test_the_inputs_of_an_all_gather_tell_which_of_two_ranks_is_wrong(tmp_path):
    program, parts = Valued(2), [b"abc", b"xyz"]
    for rank, key in enumerate(program.everywhere("all_gather", 3, 6, dtype="uint8")):
        own, whole = (int.from_bytes(it, "little") % PRIME for it in (parts[rank], b"".join(parts)))
        program.add("data", rank=rank, key=key, input={"hash": own}, output={"hash": whole + rank})
    assert findings(program, tmp_path, "confidence") == [["data_mismatch", [1], "proved"]]


def test_a_broadcast_that_all_get_wrong_alike_is_the_senders(tmp_path):
    program = Valued(4)
    for rank, key in enumerate(program.everywhere("broadcast", 4, root=1)):
        program.add("data", rank=rank, key=key, **({"input": {"hash": 1}} if rank == 1 else {"output": {"hash": 2}}))
    assert findings(program, tmp_path) == [["data_mismatch", [1]]]


def test_a_race_with_another_group_is_the_codes_fault(tmp_path):
    program = Valued(3)
    other = program.everywhere("all_reduce", 4, group=program.group(program.ranks), in_addr=4096, is_async=True)
    program.all_reduce(outputs={2: {"hash": 3}}, in_addr=4096)
    for rank, key in enumerate(other):
        program.wait(rank, key)
    assert findings(program, tmp_path, "fault_in")[0] == ["data_mismatch", [2], "code"]


@pytest.mark.parametrize(("wrong", "expected"), [(range(10), []), ([7], [["data_mismatch", [2], 7]])])
def test_a_custom_op_is_judged_only_if_its_ranks_mostly_agree(tmp_path, wrong, expected):
    program = Valued(3)
    for step in range(10):
        for rank, key in enumerate(program.everywhere("custom", 4, name="one_shot", like="all_reduce")):
            program.add("data", rank=rank, key=key, output={"hash": 5 + (rank == 2 and step in wrong)})
        program.step()
    assert findings(program, tmp_path, "step") == expected


def test_what_an_aborted_op_left_in_its_buffer_is_no_finding(tmp_path):
    program = Valued(3)
    program.all_reduce(outputs={0: {"hash": 7, "nan": 2}, 1: {"hash": 8}})
    for rank in program.ranks:
        program.add("device", rank=rank, kind="cuda")
        program.add("end", rank=rank, state="died", signal=6)
    assert {kind for kind, _ in findings(program, tmp_path)} == {"rank_died"}


def test_a_flip_comes_before_the_nan_that_it_causes_and_that_before_the_crash(tmp_path):
    program = Valued(3)
    program.all_reduce(outputs={1: {"hash": 3}})
    program.step()
    program.nan(1)
    program.add("end", rank=0, state="died", exception="ValueError: the loss is NaN", exit_code=1)
    assert findings(program, tmp_path) == [["data_mismatch", [1]], ["non_finite", [1]], ["rank_died", [0]]]


def test_a_nan_long_before_a_hang_is_found_though_the_tail_explains_the_hang(tmp_path):
    program = Valued(2)
    for step in range(30_000):
        program.nan(1) if step == 3 else program.all_reduce({0: {"hash": step**3 % PRIME}})
        program.step()
    program.op(0, "broadcast", 4, root=0)
    program.op(1, "barrier")
    for rank in program.ranks:
        program.add("end", rank=rank, state="stalled")
    run(["commtrace", "import", program.save(tmp_path), "-o", tmp_path / "trace"])
    assert [[it["culprits"], it["step"]] for it in check(tmp_path / "trace")["findings"] if "step" in it] == [[[1], 3]]


def test_nans_that_never_reach_the_parameters_are_a_warning_and_hide_no_later_one(tmp_path):
    def trained(breaks):
        program = Valued(2)
        for step in range(6):
            program.nan(0, "padded.py:1")
            program.nan(1) if breaks and step == 5 else program.all_reduce()
            program.step(number=step + 1)
            for rank in program.ranks if step < 3 else ():
                tensor = {"index": 0, "count": 4, "values": {"hash": step}}
                program.add("parameters", rank=rank, optimizer=0, number=step + 1, tensors=[tensor])
        return findings(program, tmp_path, "severity", "site")

    assert trained(breaks=False) == [["non_finite", [0], "warning", "padded.py:1"]]
    assert trained(breaks=True) == [["non_finite", [1], "error", "train.py:1"]]


@pytest.mark.parametrize(
    ("masked_steps", "expected"),
    [
        ([5], ["masked.py:1", 5]),
        ([4], ["masked.py:1", 4]),
        ([4, 5], ["masked.py:1", 4]),
        ([3], ["train.py:1", 5]),
        ([2, 5], ["train.py:1", 5]),
        ([0, 5], ["train.py:1", 5]),
        ([6], ["train.py:1", 5]),
    ],
)
def test_a_nan_is_traced_to_an_infinity_just_before_it_at_a_line_that_had_none(tmp_path, masked_steps, expected):
    program = Valued(2)
    for step in range(7):
        program.all_reduce({1: {"neg_inf": int(step in masked_steps)}}, site="masked.py:1")
        program.nan(1) if step >= 5 else program.all_reduce()
        program.step()
    assert findings(program, tmp_path, "site", "step") == [["non_finite", [1], *expected]]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"nan": 3, "pos_inf": 1}, "no value was finite on rank 1, and the largest was 2.000 on the others"),
        ({"nan": 3}, "the largest finite magnitude was 0.000 on rank 1, 2.000 on the others"),
        ({"nan": 3, "max_abs": 5.0}, "the largest finite magnitude was 5.000 on rank 1, 2.000 on the others"),
    ],
)
def test_an_input_with_no_finite_value_has_no_magnitude(tmp_path, values, expected):
    program = Valued(2)
    program.all_reduce({0: {"max_abs": 2.0}, 1: values}, {it: {"nan": 4} for it in program.ranks})
    assert findings(program, tmp_path, "details") == [["non_finite", [1], [f"step 0: {expected}"]]]


def test_nans_that_one_rank_sends_to_many_are_that_ranks(tmp_path):
    program = Valued(50)
    for step in range(3):
        values = {"hash": step, "nan": int(step == 2)}
        for peer in program.ranks[1:]:
            for rank, other, kind, side in [(0, peer, "send", "input"), (peer, 0, "recv", "output")]:
                key = program.op(rank, kind, 4, peer=other)
                program.wait(rank, key)
                program.add("data", rank=rank, key=key, **{side: values})
        program.step()
    assert findings(program, tmp_path, "step") == [["non_finite", [0], 2]]


def test_values_of_ops_that_are_not_there_are_passed_over(tmp_path):
    program = Valued(2)
    program.all_reduce()
    for fields in ({"key": [9, False, 0]}, {"member": 5}, {"launch": 0}, {"launch": 2**63}):
        program.add("data", rank=0, **{"key": [1, False, 0]} | fields, output={"hash": 2**64 - 1, "nan": 2**64 - 1})
    program.add("parameters", rank=0, optimizer=3, number=4, tensors=[])
    assert findings(program, tmp_path) == []


def test_compare_says_what_it_could_not_compare(tmp_path):
    def saved(name, ops, ranks=2):
        program = Valued(ranks)
        for _ in range(ops):
            program.all_reduce()
        return program.save(tmp_path, name)

    command = ["commtrace", "compare", saved("a.jsonl", 3), "--data"]
    comparison = json.loads(run([*command, saved("b.jsonl", 2), "--json"]).stdout)
    assert [comparison[it] for it in ("first_difference", "compared_ops", "unpaired_ops")] == [None, 4, [2, 0]]
    assert "only the base has the values of 2 more ops" in run([*command, tmp_path / "b.jsonl"]).stdout
    assert "2 and 3 ranks" in run([*command, saved("c.jsonl", 3, ranks=3)], status=1).stderr
    assert "no op has values in both" in run([*command, tmp_path / "b.jsonl", "--steps", "5.."], status=1).stderr
    assert "cannot be used with" in run([*command, tmp_path / "b.jsonl", "--junit", "-"], status=2).stderr


@pytest.mark.parametrize(("later", "expected"), [(2, []), (3, [["non_finite", [0], "w"]])])
def test_a_parameter_is_spoilt_by_more_nans_than_its_padding_began_with(tmp_path, later, expected):
    program = Valued(1)
    for number, nan in enumerate([2, 2, later]):
        program.all_reduce()
        program.step(number=number)
        tensor = {"index": 0, "count": 64, "name": "w", "values": {"hash": number, "nan": nan}}
        program.add("parameters", rank=0, optimizer=0, number=number, tensors=[tensor])
    assert findings(program, tmp_path, "parameter") == expected
