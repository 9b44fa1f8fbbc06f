"""A hung run's page opens where the ranks part, with the graph of who waits for whom."""

from playwright.sync_api import expect

from dashboard.pages import dashboard, facts, is_too_wide
from dashboard.runs import Run
from diagnoses import HANG_TIMEOUT_S, check, forked
from programs import Program
from support import run


def waits(page):
    """Each node's ranks, from the cause down, with those that it waits for."""
    read = "nodes => nodes.map(it => [it.querySelector('b').textContent, it.querySelector('.unseen')?.textContent])"
    return dict(page.locator("#waits .node").evaluate_all(read))


def test_a_real_job_in_which_one_rank_skips_an_op(visit, tmp_path):
    trace, job = tmp_path / "trace.msgpack", forked("faults.py", "skipped_step", "--backend", "gloo")
    run(["commtrace", "record", "-o", trace, "--hang-timeout", HANG_TIMEOUT_S["gloo"], "--", *job], status=3)
    finding, page = check(trace)["findings"][0], visit(dashboard(tmp_path, trace))
    expect(page.locator("#findings summary").first).to_contain_text(f"missing_op on rank 2 at {finding['site']}")
    expect(page.locator("#findings")).to_contain_text(finding["message"])
    expect(page.locator("#waits .node.culprit b")).to_have_text("rank 2")
    assert waits(page)["ranks 0-1, 3"] == "waits for rank 2"
    expect(page.locator("#inspector h3")).to_contain_text("where the ranks part")


def test_the_timeline_opens_on_the_parting_and_not_on_the_long_wait(visit, tmp_path):
    page = visit(dashboard(tmp_path, Run(stalls=1).save(tmp_path)), width=380)
    assert waits(page) == {"rank 1": None, "ranks 0, 2-3": "waits for rank 1"}
    expect(page.locator("#waits .node.culprit")).to_contain_text("data.py:9")
    expect(page.locator("#inspector h3")).to_contain_text("stands still on rank 1")
    assert facts(page.locator("#inspector"))["Took"] == "until the trace ends"
    opening = page.inner_text("#span")
    assert float(opening.removesuffix(" ms in view")) < 20
    page.get_by_role("button", name="All").click()
    expect(page.locator("#span")).to_contain_text(" s in view")
    page.get_by_role("button", name="Where they part").click()
    expect(page.locator("#span")).to_have_text(opening)
    assert not is_too_wide(page)


def test_a_chain_of_waits_leads_through_the_groups_to_its_cause(visit, tmp_path):
    program = Program(4)
    first, second = program.group([0, 1]), program.group([1, 2, 3])
    program.op(1, "all_reduce", 8, group=first)
    for rank in 2, 3:
        program.op(rank, "all_reduce", 8, group=second)
    for rank in program.ranks:
        program.add("end", rank=rank, **({"state": "stalled"} if rank else {"state": "died", "signal": 9}))
    page = visit(dashboard(tmp_path, program.save(tmp_path)))
    assert list(waits(page).items()) == [
        ("rank 0", None),
        ("rank 1", "waits for rank 0"),
        ("ranks 2-3", "waits for rank 1"),
    ]
    expect(page.locator("#waits .arrow")).to_have_count(2)


def test_a_cycle_has_an_arrow_each_way(visit, tmp_path):
    program = Program(2)
    for rank in program.ranks:
        program.wait(rank, program.op(rank, "recv", 8, peer=1 - rank))
        program.add("end", rank=rank, state="stalled")
    page = visit(dashboard(tmp_path, program.save(tmp_path)))
    assert waits(page) == {"rank 0": "waits for rank 1", "rank 1": "waits for rank 0"}
    expect(page.locator("#waits .arrow")).to_have_count(2)
