"""What `commtrace dashboard` does with bad input, with hostile text, and with more than a page has room for."""

import shutil

import pytest
from playwright.sync_api import expect

from dashboard.pages import dashboard, is_too_wide
from dashboard.runs import Run
from support import run

LIMIT = 10_000_000
HOSTILE = """"'><img src=x onerror=alert(1)><script>alert(2)</script><!--${alert(3)}"""


def test_names_from_a_trace_stay_text(visit, tmp_path):
    labels = {"label": "javascript:alert(4)", "long": "x" * 100_000}
    jobs = [Run(suffix=HOSTILE, labels=labels, day=day, slowdown=1 + day, late=2) for day in range(2)]
    jobs.append(Run(suffix=HOSTILE, labels=labels, day=2, stalls=1))
    names = [f"{day}<img src=x onerror=alert(5)>'.jsonl" for day in range(3)]
    path = dashboard(tmp_path, *(job.save(tmp_path, name) for job, name in zip(jobs, names, strict=True)))
    for fragment, holder in (
        ("#", "#filters"),
        ("#run/1", "#communicators"),
        ("#run/2", "#setup"),
        ("#pair/0/1", "main"),
    ):
        page = visit(path, fragment)
        expect(page.locator(holder)).to_contain_text(HOSTILE)
        expect(page.locator("main :is(img, script), a:not([href^='#'])")).to_have_count(0)
        assert not is_too_wide(page)
    expect(page.locator("#run-side-0 h2")).to_have_text(f"Base: {names[0]}")


def test_200_runs_fit(visit, tmp_path):
    first = tmp_path / "0.msgpack"
    run(["commtrace", "import", Run(ranks=8, steps=100, noise=0.02).save(tmp_path), "-o", first])
    alone = dashboard(tmp_path, first).stat().st_size
    assert 200 * alone > 2 * LIMIT, "whole, they would not fit"
    path = dashboard(tmp_path, first, *(shutil.copy(first, tmp_path / f"{number}.msgpack") for number in range(1, 200)))
    assert path.stat().st_size < LIMIT

    page = visit(path)
    expect(page.locator(".step-trend .chart a")).to_have_count(200)
    page.get_by_role("button", name="Show all 200 runs").click()
    for number in 20, 150:
        page.get_by_label(f"Pick {number}.msgpack").check()
    page.get_by_role("button", name="Compare the two").click()
    expect(page.locator(".verdict")).to_contain_text("same+0.0%")
    page.get_by_role("link", name="150.msgpack").click()
    expect(page.locator("#left-out")).to_contain_text("To stay small, the page holds the time from")


def test_1024_ranks_fit_and_the_culprit_is_in_view(visit, tmp_path):
    path = dashboard(tmp_path, Run(ranks=1024, steps=30, noise=0.02, stalls=777).save(tmp_path))
    assert path.stat().st_size < LIMIT
    page = visit(path)
    expect(page.locator("#waits .node b")).to_have_text(["rank 777", "ranks 0-776, 778-1023"])
    expect(page.locator("#inspector h3")).to_contain_text("on rank 777")
    expect(page.get_by_label("Go to rank").locator("option")).to_have_count(1024)
    expect(page.locator("#left-out")).to_contain_text("the time from")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["trace.jsonl", "missing.msgpack"], "missing.msgpack"),
        (["trace.jsonl", "page.html"], "page.html is one of the traces"),
        (["trace.jsonl", "garbage"], "garbage"),
        (["trace.jsonl", "./trace.jsonl"], "is there twice"),
        (["trace.jsonl", "--steps", "5..9"], "trace.jsonl: --steps needs step 8, and the trace has steps 0 to 1"),
    ],
)
def test_bad_input_is_named_and_leaves_the_old_page(tmp_path, arguments, words):
    Run(steps=2).save(tmp_path)
    (tmp_path / "garbage").write_bytes(b"\x00\xff" * 50)
    (tmp_path / "page.html").write_text("old")
    result = run(["commtrace", "dashboard", *arguments, "-o", "page.html", "--force"], status=1, cwd=tmp_path)
    assert words in result.stderr
    assert (tmp_path / "page.html").read_text() == "old"


def test_a_page_is_not_replaced_without_force_and_is_the_same_each_time(tmp_path):
    trace = Run(noise=0.02).save(tmp_path)
    path = dashboard(tmp_path, trace)
    assert "pass --force" in run(["commtrace", "dashboard", trace, "-o", path], status=1).stderr
    assert run(["commtrace", "dashboard", trace, "-o", "-"]).stdout == path.read_text()
