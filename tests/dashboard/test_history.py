"""The page of many runs, in Chromium. What it says of any two is what `compare` says."""

import json

import pytest
from playwright.sync_api import expect

from dashboard.pages import dashboard, is_too_wide, rows
from dashboard.runs import Run
from runs import Pass, prefill, server_run
from support import run

DAYS = 12
# From this day on a new NCCL makes the all-reduces twice as slow, and on that day the job hangs.
UPGRADE, HANG = 6, 9


@pytest.fixture(scope="module")
def nightly(tmp_path_factory):
    """The traces, by day, and their page. The days alternate between two queues, and one is of another size."""
    folder = tmp_path_factory.mktemp("nightly")
    traces = []
    for day in range(DAYS):
        upgrade = {"nccl": "2.29.1", "slowdown": 2} if day >= UPGRADE else {}
        job = Run(day=day, noise=0.02, labels={"queue": "ab"[day % 2]}, stalls=3 if day == HANG else None, **upgrade)
        traces.append(job.save(folder, f"day-{day}.jsonl"))
    traces.append(Run(ranks=2, day=DAYS).save(folder, "small.jsonl"))
    return traces, dashboard(folder, *reversed(traces))


def marked(page, chart):
    return page.locator(f"{chart} a:not([aria-label$=plain])").evaluate_all("all => all.map(it => it.ariaLabel)")


def test_regressions_and_hangs_are_marked_on_both_trends(visit, nightly):
    page = visit(nightly[1])
    for chart in ".step-trend", ".rate-trend":
        assert marked(page, chart) == [f"day-{UPGRADE}.jsonl: regression", f"day-{HANG}.jsonl: error"]
        expect(page.locator(f"{chart} .whisker")).to_have_count(DAYS - 1)
    expect(page.locator("#totals")).to_contain_text("▲ 1 regression▼ 1 lost bandwidth✕ 1 hung or failed")
    expect(page.locator("main")).to_contain_text("No trend for 1 run")
    page.get_by_label("Group").select_option("group 1 (mesh_tp)")
    assert marked(page, ".rate-trend") == [f"day-{HANG}.jsonl: error"]


def test_a_filter_by_label_changes_what_a_run_is_judged_against(visit, nightly):
    page = visit(nightly[1])
    page.get_by_label("queue").select_option("b")
    assert [row[1] for row in rows(page.locator("#runs"))] == [f"day-{day}.jsonl" for day in range(DAYS - 1, 0, -2)]
    for chart in ".step-trend", ".rate-trend":
        assert marked(page, chart) == [f"day-{UPGRADE + 1}.jsonl: regression", f"day-{HANG}.jsonl: error"]
    page.get_by_label("Only regressions and errors").check()
    assert len(rows(page.locator("#runs"))) == 2
    page.get_by_label("Find").fill("no such run")
    expect(page.locator("#runs")).to_contain_text("No run matches.")


def test_a_mark_leads_to_its_cause_and_back_leads_to_the_same_filter(visit, nightly):
    page = visit(nightly[1], width=380)
    assert not is_too_wide(page)
    page.get_by_label("queue").select_option("a")
    page.locator(".step-trend").get_by_label("regression").click()
    expect(page.locator("#causes li").first).to_contain_text(
        "all_reduce at train.py:41 on group 0 transfers its 64 MiB more slowly"
    )
    assert ["nccl", "2.28.9", "2.29.1"] in rows(page.locator("main"))
    assert not is_too_wide(page)
    page.go_back()
    expect(page.get_by_label("queue")).to_have_value("a")
    page.get_by_role("link", name="day-2.jsonl", exact=True).click()
    expect(page.locator("h1")).to_have_text("day-2.jsonl")


def assert_says_what_compare_says(page, *arguments):
    text = run(["commtrace", "compare", *arguments], status=None).stdout
    result = json.loads(run(["commtrace", "compare", *arguments, "--json"], status=None).stdout)
    expect(page.locator("#verdict code").last).to_have_text(" ".join(map(str, ["commtrace compare", *arguments])))
    expect(page.locator(".verdict .badge")).to_contain_text(result["verdict"])
    assert float(page.inner_text(".verdict b")[:-1]) == pytest.approx(100 * result["step_change"], abs=0.051)
    assert page.inner_text(".verdict .muted").partition(";")[0] in text
    causes = page.locator("#causes li").all_inner_texts()
    assert len(causes) == len(result["causes"])
    assert all(cause in text for cause in causes)
    expect(page.locator("#verdict .warns", has_text="Warning")).to_have_count(len(result["warnings"]))
    return result["verdict"]


def test_any_two_runs_side_by_side_have_the_verdict_of_compare(visit, nightly):
    traces, path = nightly
    page = visit(path)
    page.get_by_label("Pick day-10.jsonl").check()
    page.get_by_label("Pick day-1.jsonl").check()
    page.get_by_role("button", name="Compare the two").click()
    assert assert_says_what_compare_says(page, traces[1], traces[10]) == "regression"
    page.get_by_role("button", name="Swap").click()
    assert assert_says_what_compare_says(page, traces[10], traces[1]) == "improvement"
    for new, verdict in (8, "same"), (HANG, "inconclusive"):
        page.select_option("#side-1", traces[new].name)
        assert assert_says_what_compare_says(page, traces[10], traces[new]) == verdict
    page.select_option("#side-1", "small.jsonl")
    assert_says_what_compare_says(page, traces[10], traces[DAYS])
    expect(page.locator("#verdict")).to_contain_text("not comparable: world size")


def test_the_thresholds_are_the_users(visit, nightly, tmp_path):
    pair, options = nightly[0][UPGRADE - 1 : UPGRADE + 1], ["--threshold", "30", "--run-noise", "2"]
    page = visit(dashboard(tmp_path, *pair, *options, "--bandwidth-threshold", "60"))
    assert marked(page, ".step-trend") == marked(page, ".rate-trend") == []
    page.locator("#runs .badge.same").click()
    assert assert_says_what_compare_says(page, *pair, *options) == "same"


def test_an_address_that_names_no_run_gives_the_history(visit, nightly):
    expect(visit(nightly[1], "#pair/1/length").locator("h1")).to_have_text(f"{DAYS + 1} runs")


def test_a_server_is_judged_and_charted_by_like_steps(visit, tmp_path):
    days = [(20, 9), (2, 9), (30, 11)]
    traces = [
        server_run([prefill(1000, idle_ms=100 * decodes), *[Pass(compute_ms=ms)] * decodes] * 8).save(
            tmp_path, f"{day}.jsonl"
        )
        for day, (decodes, ms) in enumerate(days)
    ]
    page = visit(dashboard(tmp_path, *traces))
    assert marked(page, ".step-trend") == ["2.jsonl: regression"]
    page.get_by_role("link", name="1.jsonl", exact=True).click()
    expect(page.locator("main")).to_contain_text("for decode (full graph)")
