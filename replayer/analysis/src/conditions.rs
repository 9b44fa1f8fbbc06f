//! How the conditions of two runs differ: where their ranks were, their library and its settings.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_plan::tuning::{DEFAULT_CONNECTIONS, MAX_CONNECTIONS, is_tuning};
use commtrace_plan::{History, Job, Options};
use commtrace_schemas::Group;
use serde::Serialize;

use crate::count;

/// One side is null where that run did not have the thing.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Difference {
    /// `placement`, `backend`, `nccl`, a variable's name, or a group's `init` or `options`.
    pub what: String,
    pub recorded: Option<String>,
    pub replayed: Option<String>,
}

/// Of what `job` says nothing, nothing is said.
pub fn differences(job: &Job, run: &Job) -> Vec<Difference> {
    let mut found = Vec::new();
    let mut compare = |what: &str, recorded: Option<String>, replayed: Option<String>| {
        found.extend((recorded != replayed).then(|| Difference { what: what.to_owned(), recorded, replayed }));
    };
    if let Some(recorded) = placement(job) {
        compare("placement", Some(recorded), placement(run));
    }
    let (backends, on_nccl) = (joined(job.groups.values().filter_map(|it| it.backend.clone())), is_on_nccl(run));
    if backends.is_some() {
        compare("backend", job.run.replay_backend.clone().or(backends), run.run.replay_backend.clone());
    }
    let version = |job| over_ranks(job, |history| history.process.versions.get("nccl").cloned());
    if on_nccl && version(job).is_some() {
        compare("nccl", version(job), version(run));
    }
    let names = [job, run].into_iter().flat_map(|job| &job.ranks).flat_map(|history| history.process.settings.keys());
    for name in names.filter(|name| on_nccl && is_tuning(name)).collect::<BTreeSet<_>>() {
        let [recorded, replayed] = [job, run].map(|job| over_ranks(job, |it| it.process.settings.get(name).cloned()));
        if name != MAX_CONNECTIONS || recorded.is_some() || replayed.as_deref() != Some(DEFAULT_CONNECTIONS) {
            compare(name, recorded, replayed);
        }
    }
    let of_groups =
        |job: &Job, describe: fn(&Group) -> Option<String>| joined(job.groups.values().filter_map(describe));
    let init = |group: &Group| Some(if Options::default().is_eager(group) { "eager" } else { "lazy" }.into());
    compare("init", of_groups(job, init), of_groups(run, init));
    let options = |group: &Group| joined(group.options.iter().map(|(name, value)| format!("{name}={value}")));
    if on_nccl {
        compare("options", of_groups(job, options), of_groups(run, options));
    }
    found
}

fn is_on_nccl(run: &Job) -> bool {
    run.run.replay_backend.as_deref() == Some("nccl")
}

/// `8 ranks on 2 hosts with 8 × NVIDIA H100`.
fn placement(job: &Job) -> Option<String> {
    let hosts: BTreeSet<_> = job.ranks.iter().filter_map(|history| history.process.host.as_ref()).collect();
    let devices = job.ranks.iter().filter_map(|history| history.device.as_ref());
    let mut models = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, uuid) in devices.filter_map(|device| device.name.as_ref().zip(device.uuid.as_ref())) {
        models.entry(name).or_default().insert(uuid);
    }
    let gpus = joined(models.iter().map(|(name, uuids)| format!("{} × {name}", uuids.len())));
    let (ranks, gpus) = (count(job.ranks.len(), "rank"), gpus.unwrap_or_else(|| "no GPU".to_owned()));
    (!hosts.is_empty()).then(|| format!("{ranks} on {} with {gpus}", count(hosts.len(), "host")))
}

fn over_ranks(job: &Job, value: impl Fn(&History) -> Option<String>) -> Option<String> {
    joined(job.ranks.iter().filter_map(value))
}

/// The different ones among some texts.
fn joined(texts: impl Iterator<Item = String>) -> Option<String> {
    let texts = Vec::from_iter(texts.collect::<BTreeSet<_>>());
    (!texts.is_empty()).then(|| texts.join(" and "))
}
