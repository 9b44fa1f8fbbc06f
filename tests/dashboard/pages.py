"""Writes pages, and finds things on them as a reader would: by their words and their colours."""

from pathlib import Path

from playwright.sync_api import expect

from support import run

EXAMPLE = Path(__file__).parents[2] / "examples/fsdp-8-ranks.msgpack"

expect.set_options(timeout=30_000)

# The middle of each run of at least four pixels, on one line of a canvas, that have one of the theme's colours.
SPOTS = """(canvas, name) => {
  const hex = getComputedStyle(canvas).getPropertyValue(`--${name}`).trim();
  const wanted = hex.match(/\\w\\w/g).map((part) => parseInt(part, 16));
  // Chromium warns of a canvas that is read twice.
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const { data, width, height } = copy.getImageData(0, 0, canvas.width, canvas.height);
  const has = (x, y) => x < width && wanted.every((part, at) => data[(y * width + x) * 4 + at] === part);
  const spots = [];
  for (let y = 1; y < height; y++) {
    for (let x = 0, from = 0; x <= width; x++) {
      if (has(x, y)) continue;
      const middle = (from + x) >> 1;
      const isTop = !spots.some((it) => Math.abs(it.x - middle) < x - from + it.width && y - it.y < 16);
      if (x - from >= 4 && isTop) spots.push({ x: middle, y: y + 1, width: x - from });
      from = x + 1;
    }
  }
  return spots;
}"""


def dashboard(folder, *arguments):
    run(["commtrace", "dashboard", *arguments, "-o", folder / "page.html", "--force"])
    return folder / "page.html"


def spots(canvas, colour):
    """Where a canvas has bars or cells of a colour, from the top down."""
    return canvas.evaluate(SPOTS, colour)


def click(canvas, spot):
    canvas.click(position={"x": spot["x"], "y": spot["y"]})


def facts(holder):
    """A list of names and values, as a dict."""
    return dict(zip(holder.locator("dt").all_inner_texts(), holder.locator("dd").all_inner_texts(), strict=True))


def rows(holder):
    """The cells of a table's body."""
    return holder.locator("tbody tr").evaluate_all("rows => rows.map(row => [...row.cells].map(it => it.innerText))")


def is_too_wide(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
