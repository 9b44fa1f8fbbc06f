// A run's bus bandwidth by op and size.

// The shape and the class of each op's mark.
const RATE_MARKS = {
  all_reduce: ["circle", "all_reduce"],
  all_gather: ["square", "all_gather"],
  reduce_scatter: ["diamond", "reduce_scatter"],
  all_to_all: ["up", "all_to_all"],
  "send/recv": ["down", "message"],
};

const markOf = (op) => RATE_MARKS[op] ?? ["cross", "other"];

function ratePoint(row, x, y) {
  const [shape, kind] = markOf(row.op);
  const [left, top, bottom] = [x(Math.log2(row.bytes)), y(row.busbw), y(row.busbw_p99 ?? row.busbw)];
  const spread = svg("line", { class: `spread ${kind}`, x1: left, x2: left, y1: top, y2: bottom });
  const lines = () => [html("b", rateName(row)), rate(row.busbw), row.busbw_p99 > 0 && `${rate(row.busbw_p99)} at p99`];
  return svg("g", tipped(lines), spread, mark(shape, kind, left, top, 1.25));
}

function rateChart(rates) {
  if (!rates.length) return empty("No op has times of its own: they were not recorded, or all ops are in graphs.");
  const [least, most] = extent(rates.map((it) => Math.log2(it.bytes)));
  const range = [Math.floor(least - 0.5), Math.ceil(most + 0.5)];
  const axes = (width) => {
    const ticks = multiples(Math.ceil((range[1] - range[0]) / (width / 75)), Math.max(0, range[0]), range[1]);
    return {
      x: { range, ticks: ticks.map((power) => [power, bytes(2 ** power)]) },
      y: roundAxis(0, Math.max(...rates.map((it) => it.busbw)), "GB/s"),
    };
  };
  return [
    chart("Bus bandwidth by size", axes, (x, y) => rates.map((row) => ratePoint(row, x, y))),
    markLegend([...new Set(rates.map((it) => it.op))].map((op) => [...markOf(op), op])),
  ];
}

function rateTable(rates) {
  const titles = ["Op", ">Size", "On", ">Count", ">Median", ">Waiting", ">Bus bandwidth"];
  const rows = rates.map((it) => {
    const times = [micros(it.median_us), micros(it.waiting_us)];
    return [it.op, it.size, it.groups, it.count.toLocaleString("en"), ...times, rate(it.busbw)];
  });
  if (rates.some((it) => it.slowest)) {
    titles.push(">Slowest group");
    rates.forEach(({ slowest }, at) => rows[at].push(slowest && `${slowest[0]}: ${rate(slowest[1])}`));
  }
  return table(titles, rows);
}

function ratesCard(run, rates) {
  const drawing = html("div", rateChart(rates.shown.filter((it) => it.busbw > 0 && it.bytes > 0)));
  return section(
    "rates",
    "Bandwidth by size",
    "Bus bandwidth as nccl-tests defines it: the median, with a line down to p99.",
    html("div", { class: "thirds" }, drawing, rates.total > 0 && rateTable(rates.shown)),
    leftOut(rates, "row", command("show", run, "--json")),
  );
}
