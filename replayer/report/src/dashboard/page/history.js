// Many runs: filters, a trend for each series, and the list from which two are picked.

const MAX_FILTERS = 8;

// Like the filters, this outlives the view.
const listing = { picked: [], onlyMarked: false, series: 4, rows: 25 };

const isSlower = (run) => !run.error && timeChange(baseOf(run), run)?.verdict === "regression";
const lostBandwidth = (run) => !run.error && bandwidthLosses(baseOf(run), run).length > 0;
const isMarked = (run) => run.error || isSlower(run) || lostBandwidth(run);

function passesFilter(run) {
  const words = [run.name, ...Object.entries(run.labels).map((label) => label.join("="))].join(" ");
  return hasLabels(run) && words.toLowerCase().includes(filter.text.trim().toLowerCase());
}

// The labels with the fewest values get a list each. Any other can be searched for.
function filters(update) {
  const values = new Map();
  for (const [key, value] of RUNS.flatMap((run) => Object.entries(run.labels))) {
    values.set(key, (values.get(key) ?? new Set()).add(value));
  }
  const byLabel = ([key, set]) => {
    const options = [...set].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
    const onchange = (at) => {
      if (at > 0) filter.labels.set(key, options[at - 1]);
      else filter.labels.delete(key);
      update();
    };
    return labelled(key, choice(["all", ...options], options.indexOf(filter.labels.get(key)) + 1, onchange));
  };
  const oninput = ({ target }) => {
    filter.text = target.value;
    update();
  };
  return html(
    "div",
    { class: "controls", id: "filters" },
    [...values]
      .sort((a, b) => a[1].size - b[1].size)
      .slice(0, MAX_FILTERS)
      .map(byLabel),
    labelled("Find", html("input", { type: "search", placeholder: "name or label", value: filter.text, oninput })),
  );
}

function totals(runs) {
  const [slower, lost, failed] = [isSlower, lostBandwidth, (run) => run.error].map((is) => runs.filter(is).length);
  return [
    runs.length < RUNS.length && badge("label", `${runs.length} shown`),
    slower ? badge("regression", `▲ ${count(slower, "regression")}`) : badge("fine", "no regression"),
    lost > 0 && badge("regression", `▼ ${lost} lost bandwidth`),
    failed > 0 && badge("error", `✕ ${failed} hung or failed`),
    html(
      "span",
      { class: "muted" },
      `Marked: steps over ${INDEX.threshold}% slower and bandwidth over ${INDEX.bandwidth_threshold}% lower, beyond noise.`,
    ),
  ];
}

function seriesCard(runs) {
  const [first, last] = [runs[0], runs.at(-1)];
  return section(
    `series-${last.series}`,
    last.about,
    `${count(runs.length, "run")}, from ${first.name} to ${last.name}`,
    halves(stepTrend(runs), rateTrend(runs)),
    markLegend([
      ["up", "regression", "regression"],
      ["down", "improvement", "improvement"],
      ["cross", "error", "hung or failed"],
    ]),
  );
}

// The longest series comes first.
function seriesCards(runs, change) {
  const all = [...new Set(runs.map((run) => run.series))].map((id) => runs.filter((run) => run.series === id));
  const long = all.filter((series) => series.length > 1).sort((a, b) => b.length - a.length);
  const alone = all.length - long.length;
  return [
    long.slice(0, listing.series).map(seriesCard),
    long.length > listing.series && button(`Show all ${long.length} series`, () => change({ series: Infinity })),
    alone > 0 && note(`No trend for ${count(alone, "run")}: none of the others shown is of the same job and setup.`),
  ];
}

function runRow(run, tick) {
  const base = baseOf(run);
  const change = timeChange(base, run);
  const verdicts =
    change &&
    html(
      "a",
      { href: pairHref(base, run) },
      verdictBadge(change),
      lostBandwidth(run) && badge("regression", "▼ bandwidth"),
    );
  return [
    tick,
    runLink(run),
    date(run.started_ms),
    ...[run.step?.mean_ms, run.step?.ms, run.step?.p99_ms].map((ms) => millis(ms)),
    percent(change?.change),
    verdicts,
    stateBadge(run),
    labelBadges(run),
  ];
}

function runList(runs, change) {
  const listed = runs.filter((run) => !listing.onlyMarked || isMarked(run)).reverse();
  const open = () => (location.hash = pairHref(...[...listing.picked].sort((a, b) => a.id - b.id)));
  const compare = button("", open, { class: "primary", id: "compare" });
  const ticks = new Map();
  const showPicked = () => {
    ticks.forEach((tick, run) => (tick.checked = listing.picked.includes(run)));
    compare.disabled = listing.picked.length < 2;
    compare.textContent = compare.disabled ? "Tick two runs to compare" : "Compare the two";
  };
  for (const run of listed.slice(0, listing.rows)) {
    const pick = (isPicked) => {
      listing.picked = isPicked ? [...listing.picked, run].slice(-2) : listing.picked.filter((it) => it !== run);
      showPicked();
    };
    ticks.set(run, checkbox(false, pick, { "aria-label": `Pick ${run.name}` }));
  }
  showPicked();
  const onlyMarked = checkbox(listing.onlyMarked, (it) => change({ onlyMarked: it }), { id: "only-marked" });
  const steps = [">Mean step", ">Median", ">p99"];
  const titles = ["", "Run", "Started, UTC", ...steps, ">Change", "Against the run before", "Findings", "Labels"];
  return section(
    "runs",
    "Runs",
    "The newest is first. Each is judged against the last sound run of its series.",
    html("div", { class: "controls" }, compare, html("label", onlyMarked, "Only regressions and errors")),
    listed.length
      ? table(
          titles,
          [...ticks].map(([run, tick]) => runRow(run, tick)),
        )
      : empty("No run matches."),
    listed.length > listing.rows && button(`Show all ${listed.length} runs`, () => change({ rows: Infinity })),
  );
}

function historyView() {
  const summary = html("p", { class: "chips", id: "totals", "aria-live": "polite" });
  const body = html("div", { class: "stack" });
  const update = (changes) => {
    Object.assign(listing, changes);
    const [runs, focused] = [RUNS.filter(passesFilter), document.activeElement?.id];
    put(summary, totals(runs));
    put(body, seriesCards(runs, update), runList(runs, update));
    if (body.isConnected) redraw(body);
    if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  };
  update();
  const title = html("div", { class: "title" }, html("h1", count(RUNS.length, "run")), summary);
  return [title, filters(update), body];
}
