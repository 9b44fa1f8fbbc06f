"""What `check` says of a capture that holds a server's own kernel beside an NCCL op."""

import pytest

from diagnoses import verdicts
from programs import Program

OWN_KERNEL = {"name": "vllm::custom_all_reduce", "like": "all_reduce"}


@pytest.mark.parametrize("is_launched", [True, False])
@pytest.mark.parametrize(("kind", "fields", "found"), [("all_reduce", {}, 1), ("custom", OWN_KERNEL, 0)])
def test_a_custom_op_has_no_communicator_to_chain(tmp_path, kind, fields, found, is_launched):
    program = Program(2, backend="nccl")
    second = program.group([0, 1], backend="nccl")
    for rank in program.ranks:
        program.op(rank, "all_reduce", 4)
        program.add("graph_capture", rank=rank, graph=1)
        program.op(rank, kind, 4, graph=1, **fields)
        program.op(rank, "all_reduce", 4, group=second, graph=1)
        if is_launched:
            program.add("graph_launch", rank=rank, graph=1)
    expected = [("chained_graph_groups", "warning", [0, 1])] * found
    assert verdicts(program.save(tmp_path), "--platform", "rocm") == expected
