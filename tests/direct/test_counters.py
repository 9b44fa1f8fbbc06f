"""The plugin counts the chunks of NCCL's proxy thread for each peer, and writes no record for an event."""

from pathlib import Path

import pytest

from diagnoses import check
from programs import records
from support import run, started

RING = """
    rank = ranks(range(3))
    call("AllReduce", comm := nccl.join(b"a", 3, rank))
"""


@pytest.fixture(params=["alone", "beside another plugin"])
def beside(request, tmp_path_factory):
    if request.param == "alone":
        return {}
    folder = tmp_path_factory.mktemp("other")
    source, library = Path(__file__).with_name("other_plugin.c"), folder / "libnccl-profiler-other.so"
    run(["cc", "-shared", "-fPIC", "-pthread", "-DVERSION=5", source, "-o", library])
    return {"NCCL_PROFILER_PLUGIN": library, "OTHER_LOG": folder, "OTHER_MASK": 2}


def counts(links, ends, is_send):
    flows = [it for it in links["flows"] if (it["from"], it["to"], it["is_send"]) == (*ends, is_send)]
    return {it.get("channel"): [it.get(name, 0) for name in ("bytes", "posted", "done", "held")] for it in flows}


def test_a_communicator_that_ends_leaves_its_sums(job, tmp_path, beside):
    run(*job(RING + '    nccl("ncclCommDestroy", comm)', STAND_IN_CHUNKS=1000, **beside))
    written = [it for it in records(tmp_path, "links") if it["rank"] == 0]
    assert len(written) < 10
    assert counts(written[-1], (0, 1), True) == {None: [512_000, 1000, 1000, 1]}
    assert counts(written[-1], (2, 0), False) == {None: [512_000, 1001, 1000, 0]}


def test_another_processs_sends_are_counted_without_its_context(job, tmp_path):
    run(*job(RING + '    nccl("ncclCommDestroy", comm)', STAND_IN_CHUNKS=2, STAND_IN_PXN=1))
    assert counts(records(tmp_path, "links")[0], (0, 1), True) == {None: [3 * 512, 3, 3, 1]}


def test_at_a_stall_each_channel_is_written_and_the_links_are_named(job, tmp_path, beside):
    script = RING + "    import time; time.sleep(300)"
    with started(*job(script, STAND_IN_CHUNKS=5, STAND_IN_STUCK=1, **beside)) as running:
        running.until(lambda: len(list(tmp_path.glob("*.shard"))) == 3)
        links = running.until(lambda: len(it := check(tmp_path)["findings"][0].get("links", [])) == 3 and it)
        last = [it for it in records(tmp_path, "links") if it["rank"] == 0][-1]
    assert [(it["from"], it["to"], it["at"]) for it in links] == [(0, 1, "path"), (1, 2, "path"), (2, 0, "path")]
    assert counts(last, (0, 1), True) == {0: [2560, 5, 5, 0], 1: [0, 0, 0, 1]}
    assert counts(last, (2, 0), False) == {0: [2560, 5, 5, 0], 1: [0, 1, 0, 0]}
