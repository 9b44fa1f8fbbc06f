// Sizes, times and counts as people read them, to about three digits, as on the command line.

const isKnown = (value) => value !== null && value !== undefined;
const known = (format) => (value) => (isKnown(value) ? format(value) : null);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const extent = (values) =>
  values.reduce(([least, most], value) => [Math.min(least, value), Math.max(most, value)], [Infinity, -Infinity]);

const number = known((value) => value.toFixed(value >= 100 ? 0 : value >= 10 ? 1 : value >= 0.1 ? 2 : 3));
const percent = known((tenths) => `${tenths < 0 ? "-" : "+"}${(Math.abs(tenths) / 10).toFixed(1)}%`);
const rate = known((value) => `${number(value)} GB/s`);

const timeUnit = (ns) => (ns >= 1e9 ? [1e9, "s"] : ns >= 1e6 ? [1e6, "ms"] : [1e3, "µs"]);
const nanos = known((ns) => (ns === 0 ? "0" : `${number(ns / timeUnit(ns)[0])} ${timeUnit(ns)[1]}`));
const micros = known((us) => nanos(us * 1e3));
const millis = known((ms) => nanos(ms * 1e6));

// A time among others that are `stepNs` apart and reach to `mostNs`, with the digits that tell them apart.
function instant(ns, stepNs, mostNs) {
  const [size, unit] = timeUnit(mostNs);
  return `${(ns / size).toFixed(clamp(Math.ceil(-Math.log10(stepNs / size) - 1e-9), 0, 9))} ${unit}`;
}

const bytes = known((size) => {
  const power = size < 1 ? 0 : Math.min(6, Math.floor(Math.log2(size) / 10));
  const value = size / 1024 ** power;
  return `${Number.isInteger(value) ? value : number(value)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power]}`;
});

// In UTC, so that all who are sent the page see the same.
const date = known((ms) => new Date(ms).toISOString().slice(0, 16).replace("T", " "));

const stepTime = (step) => `${millis(step.mean_ms)} on average (median ${millis(step.ms)}, p99 ${millis(step.p99_ms)})`;
