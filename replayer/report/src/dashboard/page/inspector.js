// What is known of the bar that was chosen in the timeline.

function waitOf(bar, texts) {
  const { has_wait: hasWait, wait_site: site } = bar.form;
  if (!hasWait) return ["no call of its own"];
  const held = isKnown(bar.stalled)
    ? bar.stalled
      ? `held the rank for ${nanos(bar.stalled)}`
      : "did not hold the rank up"
    : "not timed";
  return [held, isKnown(site) && [" at ", code(texts[site])]];
}

function inspect(bar, { texts, is_timed: isTimed }) {
  if (!bar) return note("Click an op for its key, call site, wait and partners.");
  const { form, lane } = bar;
  const [isOp, length] = [isKnown(form.dtype), bar.end - bar.start];
  const partners = texts[form.partners];
  const open = isOp ? "never completed" : "until the trace ends";
  const took = form.is_open ? open : length ? nanos(length) : isOp && "not timed";
  return [
    html(
      "h3",
      html("i", { class: `swatch ${form.class}` }),
      `${bar.name} on rank ${lane.rank}`,
      lane.host && html("span", { class: "muted" }, ` · ${lane.host}`),
      bar === lane.parting && badge("error", "where the ranks part"),
    ),
    facts([
      ["Key (seq, is_p2p, pg_id)", form.key && code(`(${bar.seq}, ${form.key[0]}, ${form.key[1]})`)],
      ["Call site", code(texts[form.site]) ?? (isOp && "not recorded")],
      ["Size", form.bytes > 0 && `${bytes(form.bytes)} of ${texts[form.dtype]}`],
      ["Partners", partners && `${/^\d+$/.test(partners) ? "rank" : "ranks"} ${partners}`],
      isTimed && ["Start", instant(bar.start, 1e3, Math.max(bar.start, 1e6))],
      isTimed && ["Took", took],
      isKnown(bar.waiting) && [
        "Waiting for partners",
        bar.lastRank === lane.rank ? "none: it came last" : `${nanos(bar.waiting)}; rank ${bar.lastRank} came last`,
      ],
      ["Transfer", nanos(bar.transfer)],
      isOp && isTimed && ["Its wait", ...waitOf(bar, texts)],
    ]),
    isKnown(form.stack) && html("details", html("summary", "Stack"), html("pre", texts[form.stack])),
  ];
}
