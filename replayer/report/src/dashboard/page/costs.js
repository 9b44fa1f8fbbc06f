// What a run's call sites and communicators cost.

// A figure with a bar behind it, which is as long as its share of the largest.
function metered(value, most, text) {
  const bar = html("i", { style: { width: `${(100 * value) / (most || 1)}%` } });
  return isKnown(value) ? html("span", { class: "meter" }, bar, html("span", text)) : null;
}

function sitesCard(run, sites) {
  const most = Math.max(...sites.shown.map((it) => it.exposed_ms));
  const row = (it) => [
    code(it.site_text ?? it.site),
    it.name ?? it.kind,
    millis(it.transfer_ms),
    millis(it.waiting_ms),
    metered(it.exposed_ms, most, millis(it.exposed_ms)),
  ];
  return section(
    "sites",
    "Call sites",
    "Sums over the run, for the mean rank.",
    sites.total
      ? table(["Call site", "Op", ">Transfer", ">Waiting", ">Exposed"], sites.shown.map(row))
      : empty("No op has times of its own."),
    leftOut(sites, "call site", command("show", run, "--json")),
  );
}

function communicatorsCard(run, groups) {
  const most = Math.max(...groups.shown.map((it) => it.memory_bytes ?? 0));
  const row = (it) => [
    [`${it.pg_id} ${it.purpose ?? ""}`, !it.used && badge("warning", "never used")],
    html("span", { class: "clipped", title: it.ranks }, it.ranks),
    [it.backend, it.init !== "unknown" && it.init].filter(Boolean).join(", "),
    isKnown(it.time_s) ? millis(it.time_s * 1e3) : null,
    metered(it.memory_bytes, most, bytes(it.memory_bytes)),
  ];
  return section(
    "communicators",
    "Communicator cost",
    "What creating and connecting each group took.",
    groups.total
      ? table(["Group", "Members", "Init", ">Start-up", ">GPU memory"], groups.shown.map(row))
      : empty("The trace has no groups."),
    leftOut(groups, "group", command("show", run, "--json")),
  );
}
