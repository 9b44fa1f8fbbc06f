"""The `cpu` backend with far more ranks than cores. benchmarks/cpu_backend.py shows that they do not spin."""

from programs import Program, replay

RANKS = 256


def crowd():
    program = Program(RANKS)
    for count in (1, 67):
        program.everywhere("all_reduce", count * RANKS)
        program.everywhere("all_gather", count, count * RANKS)
        program.everywhere("reduce_scatter", count * RANKS, count)
        program.everywhere("all_to_all", count * RANKS)
        program.everywhere("broadcast", count * RANKS, root=RANKS - 1)
        for rank in program.ranks:
            key = program.op(rank, "send", count, peer=(rank + 1) % RANKS, member=0)
            program.op(rank, "recv", count, peer=(rank - 1) % RANKS, member=1, key=key)
            program.wait(rank, key)
    return program


def test_a_crowd_gets_the_right_data(tmp_path):
    program = crowd()
    result = replay(program.save(tmp_path), "cpu", "--verify")
    assert (result["status"], result["ops_replayed"]) == ("completed", program.count("op"))


def test_the_one_rank_of_a_crowd_that_disagrees_is_named(tmp_path):
    program = crowd()
    for rank in program.ranks:
        program.op(rank, "all_reduce", 9 if rank == 200 else 8)
    result = replay(program.save(tmp_path), "cpu", status=3)
    assert result["status"] == "hung"
    assert [(found["kind"], found["culprits"]) for found in result["findings"]] == [("size_mismatch", [200])]
