// The heat map of who arrives late: a row for each rank, and a column for each step.

// Below this share of a step, lags are noise, and no cell gets the full colour.
const LEAST_SHARE = 0.05;
const HEAT_LEFT = 52;
const HEAT_BELOW = 36;

// `rank 3`, or `ranks 4-7`.
function stretch(noun, from, many, end) {
  const last = Math.min(from + many, end) - 1;
  return last > from ? `${noun}s ${from}-${last}` : `${noun} ${from}`;
}

class HeatMap {
  canvas = html("canvas", { role: "img", "aria-label": "Each rank's lag in each step" });

  constructor(grid, stepMs) {
    this.grid = grid;
    this.cells = grid.us.flatMap((lags, row) => lags.map((lag, column) => ({ lag, row, column })));
    this.cells = this.cells.filter((cell) => isKnown(cell.lag)).sort((a, b) => a.lag - b.lag);
    this.most = Math.max(this.cells.at(-1).lag, stepMs * 1e3 * LEAST_SHARE, 1);
    this.height = clamp(grid.us.length * 26, 52, 260);
    this.rowHeight = this.height / grid.us.length;
  }

  // Where rows are thinner than the pointer can aim, the latest one near it is meant.
  cellAt({ offsetX, offsetY }) {
    const [row, column] = [offsetY / this.rowHeight, (offsetX - HEAT_LEFT) / this.columnWidth].map(Math.floor);
    const reach = Math.floor(3 / this.rowHeight);
    const cell = this.cells.findLast((it) => it.column === column && Math.abs(it.row - row) <= reach);
    const { first, per_row: perRow, per_column: perColumn } = this.grid;
    return cell && { rank: cell.row * perRow, step: first + column * perColumn, lag: cell.lag };
  }

  describe({ rank, step, lag }) {
    const { grid } = this;
    const where = [
      stretch("rank", rank, grid.per_row, grid.ranks),
      stretch(grid.unit, step, grid.per_column, grid.end),
    ];
    return [html("b", where.join(", ")), lag ? `${micros(lag)} late` : "on time"];
  }

  draw(width) {
    this.columnWidth = (width - HEAT_LEFT) / this.grid.us[0].length;
    sizeCanvas(this.canvas, width, this.height + HEAT_BELOW);
    const pen = penOf(this.canvas);
    this.paintCells(pen);
    this.paintAxes(pen, width);
  }

  // The latest are painted last and two pixels high, so that one rank in a thousand still shows.
  paintCells(pen) {
    const { rowHeight, columnWidth } = this;
    const gap = (size) => (size > 6 ? 1 : 0);
    const [cold, hot] = ["cold", "hot"].map((name) =>
      colour(name)
        .match(/\w\w/g)
        .map((hex) => parseInt(hex, 16)),
    );
    for (const { lag, row, column } of this.cells) {
      pen.fillStyle = `rgb(${cold.map((from, at) => Math.round(from + ((hot[at] - from) * lag) / this.most))})`;
      const [left, right] = [column, column + 1].map((it) => Math.round(HEAT_LEFT + it * columnWidth));
      const top = Math.min(row * rowHeight, this.height - 2);
      pen.fillRect(left, top, right - left - gap(columnWidth), Math.max(rowHeight - gap(rowHeight), 2));
    }
  }

  paintAxes(pen, width) {
    const { grid, height } = this;
    Object.assign(pen, { fillStyle: colour("muted"), font: canvasFont(), textBaseline: "middle", textAlign: "right" });
    for (const [rank, text] of wholeTicks(0, grid.ranks - 1, height * 3)) {
      pen.fillText(text, HEAT_LEFT - 6, Math.max(6, ((rank + 0.5) / grid.per_row) * this.rowHeight));
    }
    pen.textAlign = "center";
    for (const [step, text] of wholeTicks(grid.first, grid.end - 1, width)) {
      const middle = HEAT_LEFT + ((step - grid.first + 0.5) / grid.per_column) * this.columnWidth;
      pen.fillText(text, Math.min(middle, width - 12), height + 11);
    }
    pen.fillText(grid.unit, (HEAT_LEFT + width) / 2, height + 28);
    pen.rotate(-Math.PI / 2);
    pen.fillText("rank", -height / 2, 6);
  }
}

function heatMap(run, grid, timeline) {
  const map = new HeatMap(grid, run.step?.ms ?? 0);
  const handlers = {
    onpointermove(event) {
      const cell = map.cellAt(event);
      tip(event, cell && map.describe(cell));
    },
    onpointerleave: hideTip,
    onclick(event) {
      const cell = grid.unit === "step" && map.cellAt(event);
      if (!cell) return;
      if (timeline.visit(cell.rank, cell.step)) document.getElementById("timeline").scrollIntoView();
      else tip(event, ["The timeline does not hold this step of this rank."]);
    },
  };
  return [
    drawn(html("div", { class: "heat" }, fill(map.canvas, handlers)), (width) => map.draw(width)),
    html("p", { class: "legend" }, "on time", html("i", { class: "ramp" }), `${micros(map.most)} late`),
    grid.per_row > 1 &&
      note(`A row is the latest of ${grid.per_row} ranks. `, code(command("show", run, "--by-op")), " has them all."),
  ];
}

function latenessCard(run, { lateness, late_ranks: late }, timeline) {
  const rows = late.shown.map((it) => [`rank ${it.rank}`, `${it.last_in} of ${it.of}`, millis(it.delay_ms)]);
  const over = lateness?.unit === "collective" ? "in each collective" : "summed over a step";
  return section(
    "lateness",
    "Who arrives late",
    `A rank's lag behind the median rank, ${over}.`,
    lateness
      ? heatMap(run, lateness, timeline)
      : empty("No collective has times on all its ranks, but for first uses."),
    rows.length > 0 && table(["Arrived last", ">Collectives", ">Kept the others for"], rows),
  );
}
