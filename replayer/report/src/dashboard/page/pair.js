// Two runs side by side. The verdict, the causes and their tables are those of `commtrace compare`.

const warning = (...children) => html("p", { class: "warns" }, children);

function bandwidthLoss({ group, change }) {
  const gate = code(`--bandwidth-threshold ${INDEX.bandwidth_threshold}`);
  return warning(`The bus bandwidth of group ${group} is ${percent(change)}, which is a regression under `, gate, ".");
}

function verdictCard(base, run) {
  const card = (...children) => section("verdict", "Verdict", null, children);
  const whole = code(`commtrace compare ${quoted(base.path)} ${quoted(run.path)}${INDEX.flags}`);
  const [found, account] = [timeChange(base, run), accountOf(base, run)];
  if (base === run) return card(empty("Both sides are the same run."));
  if (!found) return card(empty("The page had no room for this pair. See ", whole, "."));
  const interval = found.interval && `95% interval ${found.interval.map(percent).join(" to ")}`;
  // The badge and the large figure already say how the headline begins.
  const rest = account?.headline.replace(/^\w+: (step time \S+ (?=\())?/, "");
  const verdict = html(
    "p",
    { class: "verdict" },
    verdictBadge(found),
    html("b", percent(found.change)),
    html("span", { class: "muted" }, rest ?? interval),
  );
  if (!account) {
    return card(
      verdict,
      base.series !== run.series && warning("These runs differ in their job or setup, so the change may say little."),
      note("The page had no room for this pair's causes. See ", whole, "."),
    );
  }
  return card(
    verdict,
    account.causes.length > 0 &&
      html(
        "ul",
        { id: "causes" },
        account.causes.map((cause) => html("li", cause)),
      ),
    bandwidthLosses(base, run).map(bandwidthLoss),
    account.warnings.map((text) => warning(`Warning: ${text}.`)),
    note("With one run a side, the noise between runs is assumed. This is what ", whole, " says."),
  );
}

// One of the tables that `commtrace compare` prints.
function accountCard({ title, header, text_columns: textColumns, rows }, at) {
  const capital = (text) => text.replace(/^./, (letter) => letter.toUpperCase());
  const titles = header.map((text, column) => (column < textColumns ? "" : ">") + capital(text));
  const card = section(
    `account-${at}`,
    title,
    null,
    table(titles, rows.shown),
    leftOut(rows, "row", "commtrace compare --json"),
  );
  card.classList.toggle("whole-row", header.length > 4);
  return card;
}

// For a pair that has no account.
function setupCard(sides, details) {
  const labels = (run) => Object.entries(run.labels).map(([key, value]) => [`label ${key}`, value]);
  const [before, after] = sides.map((run, side) => new Map([...details[side].setup, ...labels(run)]));
  const names = [...new Set([...before.keys(), ...after.keys()])].filter((it) => before.get(it) !== after.get(it));
  const rows = names.map((name) => [name, before.get(name) ?? "not set", after.get(name) ?? "not set"]);
  return rows.length > 0 && section("differences", "What differs", null, table(["Differs", "Base", "New"], rows));
}

function ratesSideBySide(details) {
  const [before, after] = details.map(({ rates }) => new Map(rates.shown.map((it) => [rateName(it), it.busbw])));
  const rows = [...new Set([...after.keys(), ...before.keys()])]
    .map((name) => {
      const [a, b] = [before.get(name), after.get(name)];
      return (a || b) && [name, rate(a), rate(b), a && b ? percent(Math.round((b / a - 1) * 1e3)) : null];
    })
    .filter(Boolean);
  const isCut = details.some(({ rates }) => rates.total > rates.shown.length);
  return (
    rows.length > 0 &&
    section(
      "pair-rates",
      "Bus bandwidth by op and size",
      "Medians. More is better.",
      table(["Op", ">Base", ">New", ">Change"], rows),
      isCut && note("Only each run's costliest ops are here, so a dash may be one that was left out."),
    )
  );
}

async function pairView(base, run) {
  const sides = [base, run];
  const details = await Promise.all(sides.map((it) => unpack(`run-${it.id}`)));
  const picker = (title, side) => {
    const onchange = (at) => (location.hash = pairHref(...sides.with(side, RUNS[at])));
    return labelled(
      title,
      choice(
        RUNS.map((it) => it.name),
        sides[side].id,
        onchange,
        { id: `side-${side}` },
      ),
    );
  };
  const longest = Math.max(...details.map((detail) => longestStep(detail.steps)));
  const sideCard = (it, side) =>
    section(
      `run-side-${side}`,
      [side ? "New: " : "Base: ", html("a", { href: runHref(it) }, it.name)],
      present([date(it.started_ms), it.about]).join(" · "),
      facts([
        ["Mean step", millis(it.step?.mean_ms)],
        ["Median", millis(it.step?.ms)],
        ["p99", millis(it.step?.p99_ms)],
        ["Steps", String(it.steps)],
        ["Findings", stateBadge(it)],
      ]),
      stepChart(details[side].steps, longest),
    );
  const swap = button("Swap", () => (location.hash = pairHref(run, base)), { id: "swap" });
  const tables = accountOf(base, run)?.tables.map(accountCard) ?? setupCard(sides, details);
  return [
    html("div", { class: "title" }, html("h1", "Two runs side by side")),
    html("div", { class: "controls" }, picker("Base", 0), picker("New", 1), swap),
    verdictCard(base, run),
    halves(sides.map(sideCard)),
    html("div", { class: "halves packed" }, tables, ratesSideBySide(details)),
  ];
}
