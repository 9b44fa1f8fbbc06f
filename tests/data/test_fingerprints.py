"""What `--data` records of a buffer is what the format's definition gives for it, read at the right moment."""

import pytest

import commtrace
from diagnoses import check
from support import run, torchrun

NCCL = pytest.param("nccl", marks=pytest.mark.gpu)
FORMS = ["collectives:native", "collectives:portable"]
NAMES = {
    "gloo": ["dtypes", "layouts", "sizes", *FORMS],
    "stand-in": ["sizes", *FORMS, "chained"],
    "nccl": ["dtypes", "layouts", "sizes", *FORMS, "chained", "graph"],
}
CASES = [
    pytest.param(backend, name, marks=[pytest.mark.gpu] * (backend == "nccl"))
    for backend, names in NAMES.items()
    for name in names
]


def values_by_op(rank):
    """In the order in which the ops ran."""
    order, found = {(tuple(op.key), op.member or 0): at for at, op in enumerate(rank.ops)}, {}
    for record in rank.events("data"):
        place = (record.get("launch", 0), order[tuple(record["key"]), record.get("member", 0)])
        found.setdefault(place, {}).update({side: record[side] for side in ("input", "output") if side in record})
    return [found[place] for place in sorted(found)]


@pytest.mark.parametrize(("backend", "name"), CASES)
def test_each_buffer_has_the_fingerprint_that_the_format_defines(scenarios, backend, name):
    recorded = scenarios("fingerprints.py", 2, backend, NAMES[backend], name)
    for rank in commtrace.load(recorded.trace).ranks:
        assert rank.events("note") == []
        assert values_by_op(rank) == recorded.result(rank.rank)


def test_a_capture_still_ends_with_all_its_streams_joined(scenarios):
    """The stand-in refuses one that does not, as the driver does."""
    recorded = scenarios("fingerprints.py", 2, "stand-in", ["graph"], "graph")
    assert [len(rank.events("graph_launch")) for rank in commtrace.load(recorded.trace).ranks] == [200, 200]


@pytest.mark.parametrize("backend", ["gloo", NCCL])
def test_no_form_of_op_looks_like_a_fault(tmp_path, backend):
    run(torchrun("op_forms.py", tmp_path, backend), {"COMMTRACE_DATA": 1})
    folders = sorted(tmp_path.glob("*/*"))
    about_data = {it: [finding for finding in check(it)["findings"] if "step" in finding] for it in folders}
    assert {folder: findings for folder, findings in about_data.items() if findings} == {}
    with_values = [it for it in folders if any(rank.events("data") for rank in commtrace.load(it).ranks)]
    assert len(with_values) > 0.9 * len(folders)
