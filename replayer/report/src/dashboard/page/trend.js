// One measure of a series of runs over time, with its spread and its marks.

const DAY_MS = 864e5;
const TIME_STEPS_MS = [1, 5, 15, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 12 * 3600].map((seconds) => seconds * 1e3);
// With more runs than this, a band stands for their whiskers.
const MAX_WHISKERS = 40;

// Runs stand at their start times, or in their order unless all have one. `place` gives a run's value on the axis.
function runAxis(runs, width) {
  const [from, to] = extent(runs.map((run) => run.started_ms ?? NaN));
  if (!(to > from)) {
    const place = (run) => runs.indexOf(run) + 1;
    return { range: [1, runs.length], title: "run", ticks: wholeTicks(1, runs.length, width), place };
  }
  const parts = Math.max(2, width / 95);
  const days = Math.max(1, roundStep((to - from) / DAY_MS, parts));
  const step = TIME_STEPS_MS.find((it) => (to - from) / it <= parts) ?? days * DAY_MS;
  const isOneDay = step < DAY_MS && to - from <= DAY_MS;
  const text = (ms) => {
    const [day, time] = new Date(ms).toISOString().split("T");
    if (step >= DAY_MS) return day;
    return isOneDay ? time.slice(0, step < 6e4 ? 8 : 5) : `${day.slice(5)} ${time.slice(0, 5)}`;
  };
  const title = isOneDay ? `${date(from).slice(0, 10)}, UTC` : null;
  const ticks = multiples(step, from, to).map((ms) => [ms, text(ms)]);
  return { range: [from, to], title, ticks, place: (run) => run.started_ms };
}

// A point's shape, and its class. The shape points the way that the value went.
function lookOf({ run, change }) {
  if (run.error) return ["cross", "error"];
  if (!Object.hasOwn(SIGNS, change?.verdict)) return ["circle", "plain"];
  return [change.change > 0 ? "up" : "down", change.verdict];
}

// A marked point leads to the pair behind the mark, and any other to its run.
function trendPoint(point, format, isDense) {
  const { run, base, change, left, top } = point;
  const [shape, kind] = lookOf(point);
  const lines = () => [
    html("b", run.name),
    date(run.started_ms),
    run.error ?? `${format(point.value)} (${format(point.low)} to ${format(point.high)})`,
    !run.error && point.note,
    change && `${change.verdict} ${percent(change.change) ?? ""} against ${base.name}`,
  ];
  const isPlain = kind === "plain";
  const href = isPlain || run.error ? runHref(run) : pairHref(base, run);
  return svg(
    "a",
    { href, tabindex: isPlain ? -1 : 0, "aria-label": `${run.name}: ${kind}`, ...tipped(lines) },
    svg("circle", { class: "target", cx: left, cy: top, r: isDense ? 5 : 10 }),
    mark(shape, kind, left, top, !isPlain ? 1.15 : isDense ? 0.45 : 0.9),
  );
}

// The changes, written where there is room, on the side of their marks that the line does not come from.
function changeLabels(points, rightmost) {
  let taken = -Infinity;
  return points
    .filter((point) => Object.hasOwn(SIGNS, lookOf(point)[1]))
    .map(({ change, left, top }) => {
      if (left - taken < 48) return null;
      taken = left;
      const y = change.change > 0 ? top - 12 : top + 20;
      const place = { x: left, y, "text-anchor": left > rightmost - 20 ? "end" : "middle" };
      return svg("text", { class: `change ${change.verdict}`, ...place }, percent(change.change));
    });
}

function spreadOf(points, y) {
  if (points.length <= MAX_WHISKERS) {
    return points.map((it) =>
      svg("line", { class: "whisker", x1: it.left, x2: it.left, y1: y(it.low), y2: y(it.high) }),
    );
  }
  const corners = [...points.map((it) => [it.left, y(it.high)]), ...points.map((it) => [it.left, y(it.low)]).reverse()];
  return svg("polygon", { class: "band", points: corners.join(" ") });
}

// `measure(run, base)` gives a value with its low and high, and the change from the base.
function trend(label, runs, { measure, yAxis, format }) {
  const all = runs.map((run) => ({ run, base: baseOf(run), ...measure(run, baseOf(run)) }));
  const points = all.filter((point) => point.run.error || isKnown(point.value));
  const sound = points.filter((point) => !point.run.error);
  if (!sound.length) return null;
  const [least, most] = extent(sound.flatMap((point) => [point.low, point.value, point.high]));
  const margin = Math.max((most - least) * 0.08, most * 0.03);
  const axes = (width) => ({ x: runAxis(runs, width), y: yAxis(Math.max(0, least - margin), most + margin) });
  return chart(label, axes, (x, y, { bottom, across }) => {
    for (const point of points) {
      Object.assign(point, { left: x(across.place(point.run)), top: point.run.error ? bottom : y(point.value) });
    }
    const links = points.map((point) => trendPoint(point, format, sound.length > MAX_WHISKERS));
    return [
      spreadOf(sound, y),
      svg("polyline", { class: "line", points: sound.map((it) => [it.left, it.top]).join(" ") }),
      changeLabels(points, x(across.range[1])),
      // The marked ones lie on top.
      links.sort((a, b) => a.tabIndex - b.tabIndex),
    ];
  });
}

function stepTrend(runs) {
  const measure = (run, base) =>
    run.step && {
      value: run.step.ms,
      low: run.step.low_ms,
      high: run.step.high_ms,
      note: stepTime(run.step),
      change: timeChange(base, run),
    };
  const drawing = trend("Step time of each run", runs, { measure, yAxis: timeAxis, format: millis });
  return html(
    "figure",
    { class: "step-trend" },
    caption("Step time", "median, 10th to 90th percentile"),
    drawing ?? empty("None of these runs has timed steps."),
  );
}

// It begins with the line that last lost bandwidth, or else with the busiest.
function rateTrend(runs) {
  const newest = [...runs].reverse();
  const names = [...new Set(newest.flatMap((run) => run.lines.map((line) => line.name)))];
  const lost = newest.flatMap((run) => (run.error ? [] : bandwidthLosses(baseOf(run), run)))[0];
  const holder = html("div");
  const show = (at) => {
    const measure = (run, base) => {
      const line = run.lines.find((it) => it.name === names[at]);
      const change = bandwidthChanges(base, run).find((it) => it.line === names[at]);
      return line && { value: line.busbw, low: line.busbw_p99, high: line.busbw, change };
    };
    const yAxis = (least, most) => roundAxis(least, most, "GB/s");
    const drawing = trend("Bus bandwidth of each run", runs, { measure, yAxis, format: rate });
    put(holder, drawing ?? empty("None of these runs has timed ops."));
    if (holder.isConnected) redraw(holder);
  };
  const first = Math.max(0, names.indexOf(lost?.line));
  show(first);
  const groups = names.length > 0 && choice(names, first, show, { "aria-label": "Group" });
  return html("figure", { class: "rate-trend" }, caption("Bus bandwidth", "median, down to p99", groups), holder);
}
