//! What a run ran on and with, and how that differs between two sides.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_model::{Job, Options};
use commtrace_schemas::{OpKind, Origin};
use serde::Serialize;

use super::Profile;
use super::classes::OpClass;
use super::rates::GroupRate;
use crate::conditions::{Placement, SharedAs};
use crate::{count, list};

/// Runs that differ in one of these do not measure the same thing.
const MUST_AGREE: [&str; 8] =
    ["backend", "world size", "device", "hosts", "GPU sharing", "--pace", "--compute-scale", "--max-gap"];
/// A run that does not say one of these had it all the same, as a replay has no torch and an import no device.
const MAY_BE_UNKNOWN: [&str; 13] = [
    "backend",
    "device",
    "hosts",
    "host names",
    "library",
    "origin",
    "init",
    "python",
    "torch",
    "cuda",
    "rocm",
    "nccl",
    "driver",
];
/// How many different values of one thing are named.
const MAX_VALUES: usize = 4;

type Map = fn(&Profile) -> &BTreeMap<String, String>;

/// A side is null where its runs did not have the thing.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Difference {
    pub what: String,
    pub base: Option<String>,
    pub new: Option<String>,
}

/// `used` are the groups that have ops.
pub(super) fn of(job: &Job, used: &[GroupRate]) -> BTreeMap<String, String> {
    let mut found = BTreeMap::<String, BTreeSet<String>>::new();
    let mut note = |what: &str, value: Option<&str>| {
        if let Some(value) = value.filter(|&value| found.get(what).is_none_or(|known| !known.contains(value))) {
            found.entry(what.to_owned()).or_default().insert(value.to_owned());
        }
    };
    let Placement { hosts, shared_as, .. } = Placement::of(job);
    note("origin", Some(job.run.origin).filter(|&it| it != Origin::default()).map(|it| it.to_string()).as_deref());
    note("world size", Some(&job.run.world_size.to_string()));
    note("hosts", (hosts > 0).then(|| hosts.to_string()).as_deref());
    note("GPU sharing", shared_as.map(|how| if how == SharedAs::Threads { "threads" } else { "processes" }));
    job.run.replay_options.iter().for_each(|(flag, value)| note(&format!("--{flag}"), Some(value)));
    let mut sizes = BTreeMap::<_, usize>::new();
    for group in job.groups.values() {
        *sizes.entry(group.ranks.len()).or_default() += 1;
        note("init", Some(if Options::default().is_eager(group) { "eager" } else { "lazy" }));
        group.options.iter().for_each(|(name, value)| note(&format!("group option {name}"), Some(value)));
    }
    // A job on GPUs often has a gloo group beside the others, which its replay runs as it does them.
    let backends = Vec::from_iter(used.iter().filter_map(|it| job.groups[&it.pg_id].backend.as_deref()));
    let main = backends.iter().find(|&&backend| backend != "gloo").or(backends.first());
    note("backend", job.run.replay_backend.as_deref().or(main.copied()));
    let sizes = Vec::from_iter(sizes.iter().map(|(&ranks, groups)| format!("{groups} of {}", count(ranks, "rank"))));
    note("groups", Some(&sizes.join(", ")));
    for history in &job.ranks {
        let process = &history.process;
        note("device", history.device.as_ref().and_then(|device| device.name.as_deref()));
        note("host names", process.host.as_deref());
        note("library", process.library.as_deref());
        process.versions.iter().chain(&*process.settings).for_each(|(name, value)| note(name, Some(value)));
    }
    found.into_iter().map(|(what, values)| (what, listed(&values))).collect()
}

fn listed(values: &BTreeSet<String>) -> String {
    let more = values.len().checked_sub(MAX_VALUES).filter(|&more| more > 0).map(|more| format!("{more} more"));
    list(&Vec::from_iter(values.iter().take(MAX_VALUES).cloned().chain(more)))
}

/// How the sides' values of one thing differ, if they do. With `within`, so do values that differ within a side.
fn difference(sides: [&[Profile]; 2], map: Map, what: &str, within: bool) -> Option<Difference> {
    let is_told = |value: &Option<&String>| value.is_some() || !MAY_BE_UNKNOWN.contains(&what);
    let values = |runs| BTreeSet::from_iter(<[Profile]>::iter(runs).map(|run| map(run).get(what)).filter(is_told));
    let [base, new] = sides.map(values);
    let text = |values: &BTreeSet<Option<&String>>| {
        let words = values.iter().map(|value| value.map_or("not set", String::as_str).to_owned());
        values.iter().any(Option::is_some).then(|| listed(&words.collect()))
    };
    let differ = base != new && !base.is_empty() && !new.is_empty();
    (differ || within && base.len().max(new.len()) > 1).then(|| Difference {
        what: what.to_owned(),
        base: text(&base),
        new: text(&new),
    })
}

/// The versions, settings and labels in which the sides differ.
pub(super) fn differences(sides: [&[Profile]; 2]) -> Vec<Difference> {
    let between = |map: Map| {
        let names = BTreeSet::from_iter(sides.into_iter().flatten().flat_map(|run| map(run).keys()));
        names.into_iter().filter_map(move |what| difference(sides, map, what, false))
    };
    let labels = between(|run| &run.labels).map(|it| Difference { what: format!("label {}", it.what), ..it });
    let mut setup = Vec::from_iter(between(|run| &run.setup));
    // Variables are many, and seldom matter as much as a version.
    setup.sort_by_key(|it| it.what.starts_with(char::is_uppercase) && !MUST_AGREE.contains(&it.what.as_str()));
    setup.into_iter().chain(labels).collect()
}

/// Why runs do not measure the same thing, between the sides or within one. It is empty if they are comparable.
pub fn mismatches(base: &[Profile], new: &[Profile]) -> Vec<String> {
    let differences = MUST_AGREE.iter().filter_map(|what| difference([base, new], |run| &run.setup, what, true));
    let sentences = differences.map(|Difference { what, base, new }| {
        let [base, new] = [&base, &new].map(|value| value.as_deref().unwrap_or("not set"));
        format!("{what} is {base} in the base, and {new} in the new")
    });
    let mut runs = base.iter().chain(new);
    let stranger = runs.next().and_then(|first| Some((first, runs.find(|run| !first.is_same_job(run))?)));
    sentences.chain(stranger.map(|(a, b)| format!("{} and {} have hardly an op in common", a.name, b.name))).collect()
}

/// What a job is known by after an edit: an op keeps its line or its size.
#[derive(Clone, Debug)]
pub(super) struct Signature {
    sites: BTreeSet<(OpKind, Option<String>)>,
    sizes: BTreeSet<(OpKind, Option<u64>)>,
}

impl Signature {
    pub fn of(ops: &[OpClass]) -> Self {
        let keys = || ops.iter().map(|class| &class.key);
        let sites = keys().map(|key| (key.kind, key.site.as_ref().map(|site| site.line.clone()))).collect();
        Self { sites, sizes: keys().map(|key| (key.kind, key.bytes)).collect() }
    }

    pub fn resembles(&self, other: &Self) -> bool {
        fn overlap<T: Ord>(a: &BTreeSet<T>, b: &BTreeSet<T>) -> bool {
            4 * a.intersection(b).count() >= a.len().max(b.len())
        }
        overlap(&self.sites, &other.sites) || overlap(&self.sizes, &other.sizes)
    }
}
