// What the command put into the page. A run's details are unpacked only when they are looked at.

async function unpack(id) {
  const text = atob(document.getElementById(id).textContent);
  const packed = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const INDEX = await unpack("index");
const RUNS = INDEX.runs.map((run, id) => ({ ...run, id }));
const ACCOUNTS = new Map(INDEX.pairs.accounts.map(([ids, account]) => [ids.join(), account]));

// The filters outlive the history, so that coming back from a run finds it as it was left.
const filter = { labels: new Map(), text: "" };

const hasLabels = (run) => [...filter.labels].every(([key, value]) => run.labels[key] === value);

// What a run is judged against: the last sound one of its series that has the chosen labels.
const baseOf = (run) => RUNS.findLast((it) => it.id < run.id && it.series === run.series && !it.error && hasLabels(it));

const judgement = ([verdict, change, interval]) => ({ verdict, change, interval });

// All that `commtrace compare BASE RUN` says, if the page had room for it.
const accountOf = (base, run) => base && ACCOUNTS.get(`${base.id},${run.id}`);

// Its verdict on the step time, unless the two are far apart in a very long history.
function timeChange(base, run) {
  if (!base) return null;
  const [first, verdicts] = INDEX.pairs.verdicts[base.id];
  const found = verdicts[run.id - first] ?? accountOf(base, run)?.time;
  return found && judgement(found);
}

// The lines of the bandwidth chart that fell or rose beyond the threshold, each with the group that decided it.
function bandwidthChanges(base, run) {
  const moved = Object.entries(accountOf(base, run)?.bandwidth ?? {});
  return moved.map(([line, [group, found]]) => ({ line, group, ...judgement(found) }));
}

const bandwidthLosses = (base, run) => bandwidthChanges(base, run).filter((it) => it.verdict === "regression");

const runHref = (run) => `#run/${run.id}`;
const pairHref = (base, run) => `#pair/${base.id}/${run.id}`;
const runLink = (run) => html("a", { href: runHref(run), class: "clipped wide", title: run.path }, run.name);
const rateName = ({ op, size, groups }) => `${op}, ${size}, ${groups}`;

const quoted = (path) => (/^[\w./=+:@-]+$/.test(path) ? path : `'${path.replaceAll("'", "'\\''")}'`);
const command = (verb, run, options = "") => `commtrace ${verb} ${quoted(run.path)} ${options}`.trim();

const SIGNS = { regression: "▲ ", improvement: "▼ " };
const verdictBadge = ({ verdict }) => badge(verdict, (SIGNS[verdict] ?? "") + verdict);
const labelBadges = (run) => Object.entries(run.labels).map(([key, value]) => badge("label", `${key}=${value}`));

function stateBadge(run) {
  if (run.error) return badge("error", `✕ ${run.error}`);
  return run.warnings ? badge("warning", count(run.warnings, "warning")) : badge("fine", "none");
}
