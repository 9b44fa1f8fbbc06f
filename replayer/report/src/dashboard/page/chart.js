// The frame that all charts share: scales, ticks, grid lines and titles.

const scale =
  ([from, to], [start, end]) =>
  (value) =>
    start + ((value - from) / (to - from || 1)) * (end - start);

// The round step, 1, 2 or 5 times a power of ten, that cuts a span into at most so many parts.
function roundStep(span, parts) {
  const power = 10 ** Math.floor(Math.log10(span / parts));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => span / step <= parts * (1 + 1e-9));
}

function multiples(step, from, to) {
  const first = Math.ceil(from / step - 1e-9);
  return Array.from({ length: Math.max(0, Math.floor(to / step + 1e-9) - first + 1) }, (_, at) => (first + at) * step);
}

// An axis that holds `least` and `most`, and ends at round values.
function roundAxis(least, most, title) {
  const step = roundStep(most - least || most || 1, 4);
  const from = Math.floor(least / step) * step;
  const range = [from, Math.max(Math.ceil(most / step) * step, from + step)];
  const digits = clamp(Math.ceil(-Math.log10(step) - 1e-9), 0, 9);
  return { range, title, ticks: multiples(step, ...range).map((value) => [value, value.toFixed(digits)]) };
}

// The same for times in ms, with its ticks in the unit that suits them.
function timeAxis(leastMs, mostMs) {
  const [size, unit] = timeUnit(mostMs * 1e6);
  const axis = roundAxis((leastMs * 1e6) / size, (mostMs * 1e6) / size, unit);
  const inMs = (value) => (value * size) / 1e6;
  return { ...axis, range: axis.range.map(inMs), ticks: axis.ticks.map(([value, text]) => [inMs(value), text]) };
}

const wholeTicks = (from, to, width) =>
  multiples(Math.max(1, roundStep(to - from || 1, Math.max(2, width / 70))), from, to).map((at) => [at, String(at)]);

// `axes(width)` gives the x and y axes, and `marks(x, y)` what is drawn on them.
function chart(label, axes, marks, height = 220) {
  const holder = html("div", { class: "chart" });
  return drawn(holder, (width) => {
    const [left, right, top] = [48, width - 12, 26];
    const { x: across, y: up } = axes(right - left);
    const bottom = height - (across.title ? 38 : 24);
    const [x, y] = [scale(across.range, [left + 8, right - 8]), scale(up.range, [bottom, top])];
    const text = (at, down, anchor, words) => svg("text", { x: at, y: down, "text-anchor": anchor }, words);
    const anchor = (at) => (at > width - 30 ? "end" : "middle");
    put(
      holder,
      svg(
        "svg",
        { width, height, role: "group", "aria-label": label },
        up.ticks.map(([value, words]) => [
          svg("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }),
          text(left - 8, y(value) + 4, "end", words),
        ]),
        across.ticks.map(([value, words]) => [
          svg("line", { class: "tick", x1: x(value), x2: x(value), y1: bottom, y2: bottom + 4 }),
          text(x(value), bottom + 17, anchor(x(value)), words),
        ]),
        text(left - 8, 11, "end", up.title),
        across.title && text((left + right) / 2, height - 3, "middle", across.title),
        marks(x, y, { top, bottom, across }),
      ),
    );
  });
}

// Marks differ in shape as well as in colour.
const SHAPES = {
  circle: "M-4,0a4,4 0 1 0 8,0a4,4 0 1 0 -8,0",
  square: "M-3.7,-3.7h7.4v7.4h-7.4z",
  diamond: "M0,-5.2l5.2,5.2l-5.2,5.2l-5.2,-5.2z",
  up: "M0,-6l5.5,10h-11z",
  down: "M0,6l5.5,-10h-11z",
  cross: "M-5,-3l2,-2l3,3l3,-3l2,2l-3,3l3,3l-2,2l-3,-3l-3,3l-2,-2l3,-3z",
};

const mark = (shape, kind, x, y, size = 1) =>
  svg("path", { class: `mark ${kind}`, d: SHAPES[shape], transform: `translate(${x},${y}) scale(${size})` });

// Each entry is a shape, its class and its text.
const markLegend = (entries) =>
  html(
    "ul",
    { class: "legend" },
    entries.map(([shape, kind, text]) =>
      html("li", svg("svg", { width: 14, height: 14, "aria-hidden": "true" }, mark(shape, kind, 7, 7)), text),
    ),
  );
