"""The size of a dashboard of 200 runs or of 1,024 ranks, and how long it takes to write and to open.

    python benchmarks/dashboard.py [--generator PATH] [--rounds 3]

It needs commtrace, Chromium and playwright, and cargo to build the generator of traces. A time in the browser runs
until the frame with the result has been painted, and is the median of the rounds. A page of one run of 8 ranks is the
yardstick. The exit code is 1 unless every page is under 10 MB.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright
from shapes import build_generator

LIMIT = 10_000_000
# The number of runs, and the generator's options for each.
CASES = {
    "1 run of 8 ranks": (1, "--ranks=8 --tp=2 --pp=2 --ops=2000"),
    "200 runs of 8 ranks": (200, "--ranks=8 --tp=2 --pp=2 --ops=2000"),
    "1 run of 1,024 ranks": (1, "--ranks=1024 --ops=2000"),
    "1 hung run of 1,024 ranks": (1, "--ranks=1024 --ops=2000 --hang=skip"),
}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-gpu"]
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
ZOOM_OUT = "[...document.querySelectorAll('button')].find(it => it.textContent == 'All').click()"


def seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def write(generator: Path, folder: Path, runs: int, options: str) -> tuple[Path, float]:
    """The page, and the seconds that it took to write."""
    traces, page = [folder / f"{number}.msgpack" for number in range(runs)], folder / "page.html"
    subprocess.run([generator, traces[0], *options.split()], check=True)
    for trace in traces[1:]:
        trace.hardlink_to(traces[0])
    command = ["commtrace", "dashboard", *traces, "-o", page]
    return page, seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def read(browser: Browser, path: Path) -> tuple[float, float]:
    """The seconds to open a page, and to paint all of a run's timeline."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})

    def show(fragment: str, selector: str) -> None:
        page.goto(path.as_uri() + fragment)
        page.wait_for_function("selector => document.querySelector(selector)", arg=selector)
        page.evaluate(PAINTED)

    opening = seconds(lambda: show("", "main[aria-busy=false]"))
    show("#run/0", "#timeline canvas")
    zooming = seconds(lambda: page.evaluate(f"{ZOOM_OUT}, {PAINTED}"))
    page.close()
    return opening, zooming


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--generator", type=Path, help="benchmarks/generator, if it has been built")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    generator, sizes, yardstick = args.generator or build_generator(), [], None
    print("| Page | MB | Written in, s | Opens in, s | Times the first | Zooms out in, ms |\n|---|--:|--:|--:|--:|--:|")
    with sync_playwright() as playwright:
        program = shutil.which(os.environ.get("CHROMIUM") or "chromium")
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        for name, (runs, options) in CASES.items():
            with tempfile.TemporaryDirectory() as folder:
                page, writing = write(generator, Path(folder), runs, options)
                rounds = [read(browser, page) for _ in range(args.rounds)]
                sizes.append(page.stat().st_size)
            opening, zooming = map(statistics.median, zip(*rounds, strict=True))
            yardstick = yardstick or opening
            cells = f"{writing:.1f} | {opening:.2f} | {opening / yardstick:.1f} | {zooming * 1e3:.0f}"
            print(f"| {name} | {sizes[-1] / 1e6:.1f} | {cells} |", flush=True)
    print("\nEvery page is" if max(sizes) < LIMIT else "\nNOT every page is", "under 10 MB.")
    return 0 if max(sizes) < LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
