// How each step of a run was spent, as a stack of its parts.

// The class and the name of each part, in the order of the data.
const STEP_PARTS = [
  ["compute", "compute"],
  ["hidden", "compute, hiding communication"],
  ["exposed", "exposed communication"],
  ["graph", "in graphs"],
];

const sum = (values) => values.reduce((a, b) => a + b, 0);

// A first step that compiles or warms up would flatten all others, so it may run off the top.
function longestStep(steps) {
  const times = steps.map(([, , parts]) => sum(parts));
  const rest = Math.max(0, ...times.slice(1));
  return Math.min(Math.max(0, ...times), rest * 1.3 || Infinity);
}

function stepColumn([from, to, parts], x, y, top) {
  const middle = x((from + to) / 2);
  const width = Math.min((x(to + 0.5) - x(from - 0.5)) * 0.8, 40);
  const level = (upTo) => Math.max(y(sum(parts.slice(0, upTo))), top);
  const boxes = STEP_PARTS.map(([kind], at) =>
    svg("rect", { class: kind, x: middle - width / 2, width, y: level(at + 1), height: level(at) - level(at + 1) }),
  );
  const lines = () => [
    html("b", `${to > from ? `steps ${from}-${to}` : `step ${from}`}: ${millis(sum(parts))}`),
    parts.map((ms, at) => ms > 0 && `${STEP_PARTS[at][1]}: ${millis(ms)}`),
  ];
  const overflow = y(sum(parts)) < top - 1 && svg("text", { x: middle - 3, y: top - 5 }, `↑ ${millis(sum(parts))}`);
  return svg("g", tipped(lines), boxes, overflow);
}

function stepChart(steps, mostMs = longestStep(steps)) {
  if (!steps.length || !mostMs) {
    return empty("The trace has no steps, which commtrace.step() marks, or their ops have no times.");
  }
  const [first, last] = [steps[0][0], steps.at(-1)[1]];
  const axes = (width) => ({
    x: { range: [first - 0.5, last + 0.5], title: "step", ticks: wholeTicks(first, last, width) },
    y: timeAxis(0, mostMs),
  });
  return [
    chart("How each step was spent", axes, (x, y, { top }) => steps.map((step) => stepColumn(step, x, y, top))),
    legend(STEP_PARTS.filter((_, at) => steps.some(([, , parts]) => parts[at] > 0))),
  ];
}
