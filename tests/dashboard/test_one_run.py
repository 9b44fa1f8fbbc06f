"""The page of one run, in Chromium."""

import pytest
from playwright.sync_api import expect

from dashboard.pages import EXAMPLE, click, dashboard, facts, is_too_wide, rows, spots
from dashboard.runs import SITES, Run
from programs import Program, show
from support import run


@pytest.fixture(scope="module")
def late(tmp_path_factory):
    """Rank 2 comes 6 ms late to the all-reduces of each step."""
    folder = tmp_path_factory.mktemp("late")
    return dashboard(folder, Run(late=2, steps=30).save(folder))


def test_findings_come_first(visit, late):
    page = visit(late)
    assert page.locator("h2").all_inner_texts()[:2] == ["Findings", "Timeline"]
    expect(page.locator("#findings summary")).to_contain_text("straggler on rank 2")


def test_causes_have_their_gains_beside_the_critical_path(visit, late):
    card = visit(late).locator("#why")
    expect(card).to_contain_text("With its losses mended it would take")
    expect(card.locator("tbody tr").first).to_contain_text("slow_rank on rank 2")
    expect(card).to_contain_text("transfer of all_reduce")


def test_a_click_on_an_op_shows_its_key_call_site_wait_and_partners(visit, late):
    page = visit(late)
    canvas, inspector = page.locator("#timeline canvas"), page.locator("#inspector")
    # At the left edge is the end of the step before.
    click(canvas, next(spot for spot in spots(canvas, "all_reduce") if spot["x"] > 500))
    expect(inspector.locator("h3")).to_have_text("all_reduce on rank 0 · node0")
    expected = {
        "Key (seq, is_p2p, pg_id)": "(31, false, 0)",
        "Call site": SITES["all_reduce"],
        "Size": "64 MiB of float32",
        "Partners": "ranks 0-3",
        "Waiting for partners": "6.00 ms; rank 2 came last",
        "Transfer": "1.00 ms",
        "Its wait": f"held the rank for 7.00 ms at {SITES['wait']}",
    }
    assert expected.items() <= facts(inspector).items()

    click(canvas, spots(canvas, "message")[-1])
    expect(inspector.locator("h3")).to_contain_text("recv on rank 3")
    assert {"Key (seq, is_p2p, pg_id)": "(16, true, 2)", "Partners": "rank 2"}.items() <= facts(inspector).items()


def test_the_keyboard_goes_from_an_op_to_its_partner_and_to_the_next(visit, late):
    page = visit(late)
    canvas, title = page.locator("#timeline canvas"), page.locator("#inspector h3")
    click(canvas, spots(canvas, "all_gather")[0])
    page.keyboard.press("ArrowRight")
    expect(title).to_contain_text("send on rank 0")
    page.keyboard.press("ArrowDown")
    expect(title).to_contain_text("recv on rank 1")
    page.keyboard.press("Escape")
    expect(title).to_have_count(0)


def test_the_timeline_zooms_and_pans(visit, late):
    page = visit(late)
    canvas, span = page.locator("#timeline canvas"), page.locator("#span")
    expect(span).to_have_text("12.1 ms in view")
    before = spots(canvas, "all_gather")[0]

    canvas.hover(position={"x": 500, "y": 10})
    page.mouse.down()
    canvas.hover(position={"x": 600, "y": 10})
    page.mouse.up()
    assert spots(canvas, "all_gather")[0]["x"] == pytest.approx(before["x"] + 100, abs=1)

    page.get_by_label("Zoom in").click()
    expect(span).to_have_text("6.05 ms in view")
    canvas.hover()
    page.keyboard.down("Control")
    page.mouse.wheel(0, 100)
    page.keyboard.up("Control")
    expect(span).to_have_text("9.03 ms in view")
    page.get_by_role("button", name="All").click()
    expect(span).to_have_text("621 ms in view")
    page.get_by_role("button", name="Reset").click()
    assert spots(canvas, "all_gather")[0] == before


def test_the_heat_map_shows_the_late_rank_and_leads_to_its_step(visit, late):
    page = visit(late)
    canvas = page.locator("#lateness canvas")
    hottest = spots(canvas, "hot")
    assert len({spot["y"] for spot in hottest}) <= 2, "one row, which is two bars high"
    canvas.hover(position={"x": canvas.bounding_box()["width"] - 5, "y": hottest[0]["y"]})
    expect(page.locator("#tip")).to_have_text("rank 2, step 296.00 ms late")
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#inspector h3")).to_contain_text("step 29 on rank 2")
    assert rows(page.locator("#lateness"))[0][0] == "rank 2"


def test_bandwidth_by_size_and_what_communicators_cost(visit, late):
    page = visit(late)
    # 64 MiB in 1 ms, times 2 (n - 1) / n.
    assert ["all_reduce", "64 MiB", "101 GB/s"] in [[row[0], row[1], row[-2]] for row in rows(page.locator("#rates"))]
    expect(page.locator("#rates .chart .mark")).to_have_count(4)
    assert rows(page.locator("#communicators"))[0] == ["0", "ranks 0-3", "nccl, eager", "200 ms", "512 MiB"]


def test_the_theme_is_the_systems_until_the_button_is_pressed(visit, late):
    page = visit(late, color_scheme="dark")
    canvas = page.locator("#timeline canvas")
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 20, 25)")
    dark = spots(canvas, "all_gather")
    page.get_by_role("button", name="Light theme").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    assert len(spots(canvas, "all_gather")) == len(dark) == 4


def test_a_recording_from_gpus_fits_a_phone_and_has_all_its_ranks(visit, tmp_path):
    page = visit(dashboard(tmp_path, EXAMPLE), width=380)
    assert not is_too_wide(page)
    expect(page.locator("#left-out")).to_have_count(0)
    page.get_by_label("Go to rank").select_option("7")
    expect(page.locator("#inspector h3")).to_contain_text("on rank 7")
    sites = [site["site"] for site in show(EXAMPLE)["sites"]]
    assert [row[0] for row in rows(page.locator("#sites"))] == sites


def test_a_replay_says_what_it_ran_on(visit, tmp_path):
    run(["replay", Run(steps=3).save(tmp_path), "--backend", "cpu", "-o", tmp_path / "run.msgpack"])
    page = visit(dashboard(tmp_path, tmp_path / "run.msgpack"))
    expect(page.locator(".title")).to_contain_text("4 ranks replayed on cpu")
    assert spots(page.locator("#timeline canvas"), "all_reduce")


def test_steps_chooses_where_the_timeline_opens(visit, tmp_path):
    page = visit(dashboard(tmp_path, Run().save(tmp_path), "--steps", "2..4"))
    canvas = page.locator("#timeline canvas")
    assert len(spots(canvas, "all_gather")) == 2 * 4
    click(canvas, spots(canvas, "all_gather")[0])
    assert facts(page.locator("#inspector"))["Key (seq, is_p2p, pg_id)"] == "(3, false, 1)"


@pytest.mark.parametrize(("ops", "words"), [(0, "The trace holds no ops."), (3, "The trace has no times")])
def test_a_trace_with_little_in_it_says_so(visit, tmp_path, ops, words):
    program = Program(2)
    for _ in range(ops):
        program.everywhere("all_reduce", 8)
    page = visit(dashboard(tmp_path, program.save(tmp_path)))
    expect(page.locator("#timeline")).to_contain_text(words)
    assert not any(word in page.inner_text("main") for word in ("NaN", "undefined", "null", "Infinity"))


def test_a_group_is_called_lazy_only_if_the_trace_says_so(visit, tmp_path):
    program = Program(2, backend="nccl")
    program.everywhere("all_reduce", 8)
    program.everywhere("all_reduce", 8, group=program.group([0, 1], backend="nccl", init="lazy"))
    page = visit(dashboard(tmp_path, program.save(tmp_path)))
    assert [row[2] for row in rows(page.locator("#communicators"))] == ["nccl", "nccl, lazy"]
