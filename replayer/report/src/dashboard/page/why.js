// Why a run's steps take what they do, as `commtrace why` has it.

function whyCard(run, why) {
  if (!why) return null;
  const most = Math.max(...why.causes.map((it) => it.gain_ms));
  const cause = (it) => [
    [html("b", it.title), html("div", it.message), html("small", `Try: ${it.advice}`)],
    metered(it.gain_ms, most, millis(it.gain_ms)),
  ];
  const longest = Math.max(...why.path.shown.map((it) => it.ms));
  const part = (it) => [it.what, it.ranks, metered(it.ms, longest, millis(it.ms))];
  return section(
    "why",
    "What a fix would win",
    why.headline,
    why.causes.length > 0 && table(["Cause", ">Gain a step"], why.causes.map(cause)),
    table(["Critical path", "Ranks", ">A step"], why.path.shown.map(part)),
    leftOut(why.path, "part", command("why", run, "--json")),
    why.notes.map((text) => note(`Note: ${text}`)),
  );
}
