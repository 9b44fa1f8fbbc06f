// One run: its findings first, then its timeline, and then where its time and memory went.

function runTitle(run, doubts) {
  const base = baseOf(run);
  const change = timeChange(base, run);
  const steps = run.step && `${count(run.steps, "step")} of ${stepTime(run.step)}, ${run.step.source}`;
  const started = isKnown(run.started_ms) && `${date(run.started_ms)} UTC`;
  const against =
    change &&
    html(
      "a",
      { href: pairHref(base, run) },
      verdictBadge(change),
      ` ${percent(change.change) ?? ""} against ${base.name}`,
    );
  return html(
    "div",
    { class: "title" },
    html("h1", run.name),
    html("p", { class: "muted" }, present([run.about, steps, started]).join(" · ")),
    html("p", { class: "chips" }, labelBadges(run), against),
    doubts.map((doubt) => html("p", { class: "warns" }, `This run ${doubt}.`)),
  );
}

async function runView(run) {
  const detail = await unpack(`run-${run.id}`);
  const timeline = new Timeline(detail.timeline);
  const steps = section(
    "steps",
    "Where each step goes",
    "The mean over ranks, without start-up.",
    stepChart(detail.steps),
  );
  return [
    runTitle(run, detail.doubts),
    findingsCard(run, detail),
    timelineCard(run, timeline),
    whyCard(run, detail.why),
    halves(steps, latenessCard(run, detail, timeline)),
    ratesCard(run, detail.rates),
    halves(sitesCard(run, detail.sites), communicatorsCard(run, detail.communicators)),
    section("setup", "Setup", null, facts(detail.setup)),
  ];
}
