// What is wrong with a run, and the ranks' ops around the point where they part.

// What some ranks did `offset` calls after the parting, or before it if that is negative.
function partingCell(column, offset) {
  if (offset === column.after.length) return html("td", html("i", column.then));
  const cell = offset < 0 ? column.before.at(offset) : column.after[offset];
  if (!cell) return html("td");
  const place = present([cell.key && `group ${cell.key[2]} #${cell.key[0]}`, cell.site_text ?? cell.site]).join(" · ");
  return html("td", html("div", cell.call), html("small", place));
}

function partingTable(columns, run) {
  const [before, after] = ["before", "after"].map((part) => Math.max(...columns.shown.map((it) => it[part].length)));
  const titles = columns.shown.map((it) =>
    html("th", { scope: "col" }, it.ranks, it.is_culprit && badge("error", "to blame")),
  );
  const row = (offset) => {
    const cells = columns.shown.map((column) => partingCell(column, offset));
    return html("tr", { class: offset === 0 && "parts" }, html("th", { scope: "row" }, offset === 0 && "▶"), cells);
  };
  const rows = Array.from({ length: before + after + 1 }, (_, at) => row(at - before));
  const whole = html("table", html("thead", html("tr", html("td"), titles)), html("tbody", rows));
  return html(
    "figure",
    { class: "parting" },
    caption("Where the ranks part"),
    html("div", { class: "scrolls", tabindex: 0 }, whole),
    leftOut(columns, "column", command("check", run, "--json")),
  );
}

function placement({ rank, host, gpu, pid }) {
  const parts = [host, isKnown(gpu) && `GPU ${gpu}`, isKnown(pid) && `pid ${pid}`].filter(Boolean);
  return parts.length > 0 && `rank ${rank} ran on ${parts.join(", ")}`;
}

function findingBlock(finding, run, isFirst, waits) {
  const { severity, kind, culprits, site, columns } = finding;
  const lines = present([finding.details.shown, finding.processes.shown.map(placement)]);
  const figures = present([columns.shown.length > 1 && partingTable(columns, run), waits && waitGraph(waits, run)]);
  return html(
    "details",
    { class: `finding ${severity}`, open: isFirst },
    html(
      "summary",
      badge(severity, severity),
      html("b", kind),
      culprits && ` on ${culprits}`,
      site && [" at ", code(site)],
      finding.is_suspected && " (suspected)",
    ),
    html("p", finding.message),
    html("p", html("b", "Try: "), finding.advice),
    figures.length > 0 && (columns.shown.length > 2 ? html("div", { class: "stack" }, figures) : halves(figures)),
    lines.length > 0 &&
      html(
        "ul",
        { class: "muted" },
        lines.map((line) => html("li", line)),
      ),
    leftOut(finding.details, "line", command("check", run)),
    leftOut(finding.processes, "culprit", command("check", run, "--json")),
  );
}

function findingsCard(run, { findings, notes, waits, is_inconclusive }) {
  const blocks = findings.shown.map((finding, at) => findingBlock(finding, run, at === 0, at === 0 && waits));
  const none = notes.total ? "None in what the trace holds, but see the notes." : "None: the ranks agree on every op.";
  return section(
    "findings",
    "Findings",
    is_inconclusive ? "No verdict, since evidence is missing: see the notes." : blocks.length ? null : none,
    blocks,
    leftOut(findings, "finding", command("check", run, "--json")),
    notes.shown.map((text) => note(`Note: ${text}`)),
    leftOut(notes, "note", command("check", run)),
  );
}
