"""An absent rank and a repeated launch of a graph cost next to nothing, so these small inputs fit under the cap."""

import json

import pytest

from programs import Program
from untrusted_input.inputs import MOST_RANKS, capped, profile

GRAPH_OPS = LAUNCHES = 5000


def report(verb, path, *options):
    return json.loads(capped(verb, path, "--json", *options, status=0).stdout)


def test_one_ranks_profile_of_a_large_job(tmp_path):
    path = profile(tmp_path, 16_384, [{"Collective name": "allreduce"}] * 20_000)
    assert report("check", path)["ops"] == 20_000
    assert report("show", path)["ranks"][0]["ops"] == {"all_reduce": 20_000}


def test_two_ranks_of_the_largest_world(tmp_path):
    program = Program(2)
    program.lines.insert(0, {"event": "run", "world_size": MOST_RANKS})
    program.everywhere("all_reduce", 64)
    path = program.save(tmp_path)
    assert "Checked 2 ops" in capped("check", path, status=0).stdout
    assert capped("show", path, status=0).stdout.startswith(f"{MOST_RANKS} ranks")


@pytest.fixture
def launches(tmp_path):
    program = Program(2)
    for rank in program.ranks:
        program.add("graph_capture", rank=rank, graph=0)
        for count in range(GRAPH_OPS):
            program.op(rank, "all_reduce", 8 + count, graph=0)
        for _ in range(LAUNCHES):
            program.add("graph_launch", rank=rank, graph=0)
    capped("import", program.save(tmp_path), "-o", tmp_path / "trace", status=0)
    return tmp_path / "trace"


def test_a_large_graph_is_read_once_however_often_it_is_launched(launches):
    assert report("check", launches)["ops"] == 2 * GRAPH_OPS * LAUNCHES
    assert report("show", launches)["steps"] == LAUNCHES


def test_a_few_of_its_launches_can_be_kept_or_replayed(launches, tmp_path):
    capped("merge", launches, "--last", 200, "-o", tmp_path / "last", status=0)
    assert report("check", tmp_path / "last")["ops"] == 2 * GRAPH_OPS
    replayed = report("replay", launches, "--backend", "cpu", "--pace", "none", "--steps", "0..3")
    assert (replayed["status"], replayed["ops_replayed"]) == ("completed", 2 * 3 * GRAPH_OPS)
