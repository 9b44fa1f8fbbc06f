//! How the conditions of two runs differ: where their ranks were, their library and its settings.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_model::tuning::{DEFAULT_CONNECTIONS, MAX_CONNECTIONS, is_tuning};
use commtrace_model::{History, Job, Options};
use commtrace_schemas::Group;
use serde::Serialize;

use crate::count;

/// One side is null where that run did not have the thing.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Difference {
    /// `placement`, `backend`, `torch`, `nccl`, a variable's name, or a group's `init` or `options`.
    pub what: String,
    pub recorded: Option<String>,
    pub replayed: Option<String>,
}

/// Where a job's ranks ran, as far as its trace says.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub hosts: usize,
    pub gpus: usize,
    /// The processes that ran ranks on GPUs.
    pub processes: usize,
    /// If any two ranks shared a GPU.
    pub shared_as: Option<SharedAs>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SharedAs {
    Threads,
    Processes,
}

impl Placement {
    pub fn of(job: &Job) -> Self {
        let (mut hosts, mut gpus, mut processes, mut on_gpus) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new(), 0);
        for history in &job.ranks {
            let (rank, process, device) = (history.rank, &history.process, &history.device);
            hosts.extend(&process.host);
            if let Some(uuid) = device.as_ref().and_then(|device| device.uuid.as_ref()) {
                gpus.insert(uuid);
                processes.insert((uuid, &process.host, process.pid.ok_or(rank)));
                on_gpus += 1;
            }
        }
        let how = if processes.len() < on_gpus { SharedAs::Threads } else { SharedAs::Processes };
        let shared_as = (gpus.len() < on_gpus).then_some(how);
        Self { hosts: hosts.len(), gpus: gpus.len(), processes: processes.len(), shared_as }
    }
}

/// Processes that share a GPU take turns on it.
#[derive(Clone, Copy, Debug)]
pub struct Turns {
    /// The time in which each has had one.
    pub round_ns: f64,
    /// From a random moment until a process runs.
    pub mean_wait_ns: f64,
}

impl Turns {
    /// As measured on an H200.
    const TURN_NS: f64 = 2.3e6;

    pub fn of(job: &Job) -> Option<Self> {
        let Placement { gpus, processes, shared_as, .. } = Placement::of(job);
        (shared_as == Some(SharedAs::Processes)).then(|| {
            let round_ns = processes.div_ceil(gpus) as f64 * Self::TURN_NS;
            Self { round_ns, mean_wait_ns: (round_ns - Self::TURN_NS).powi(2) / round_ns / 2.0 }
        })
    }
}

/// Of what `job` says nothing, nothing is said.
pub fn differences(job: &Job, run: &Job) -> Vec<Difference> {
    let mut found = Vec::new();
    let mut compare = |what: &str, recorded: Option<String>, replayed: Option<String>| {
        found.extend((recorded != replayed).then(|| Difference { what: what.to_owned(), recorded, replayed }));
    };
    if let Some(recorded) = placement(job).filter(|_| run.run.replay_backend.as_deref() != Some("sim")) {
        compare("placement", Some(recorded), placement(run));
    }
    let (backends, on_nccl) = (joined(job.groups.values().filter_map(|it| it.backend.clone())), is_on_nccl(run));
    if backends.is_some() && (job.run.replay_backend.is_some() || backends.as_deref() != torch_backend(run)) {
        compare("backend", backend(job).or(backends), backend(run));
    }
    let version = |job, name: &str| over_ranks(job, |history| history.process.versions.get(name).cloned());
    if torch_backend(run).is_some() && version(job, "torch").is_some() {
        compare("torch", version(job, "torch"), version(run, "torch"));
    }
    if on_nccl && version(job, "nccl").is_some() {
        compare("nccl", version(job, "nccl"), version(run, "nccl"));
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

/// For a replay on `torch`, the library that ran it.
pub fn torch_backend(run: &Job) -> Option<&str> {
    let settings = &run.ranks.first().filter(|_| run.run.replay_backend.as_deref() == Some("torch"))?.process.settings;
    settings.get("COMMTRACE_TORCH_BACKEND").map(String::as_str)
}

/// What ran a replay: `nccl`, or `torch with gloo`.
fn backend(run: &Job) -> Option<String> {
    torch_backend(run).map(|library| format!("torch with {library}")).or_else(|| run.run.replay_backend.clone())
}

fn is_on_nccl(run: &Job) -> bool {
    torch_backend(run).or(run.run.replay_backend.as_deref()).is_some_and(|library| library.starts_with("nccl"))
}

/// `8 ranks on 2 hosts with 8 × NVIDIA H100`.
fn placement(job: &Job) -> Option<String> {
    let Placement { hosts, shared_as, .. } = Placement::of(job);
    let devices = job.ranks.iter().filter_map(|history| history.device.as_ref());
    let mut models = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, uuid) in devices.filter_map(|device| device.name.as_ref().zip(device.uuid.as_ref())) {
        models.entry(name).or_default().insert(uuid);
    }
    let gpus = joined(models.iter().map(|(name, uuids)| format!("{} × {name}", uuids.len())));
    let (ranks, gpus) = (count(job.ranks.len(), "rank"), gpus.unwrap_or_else(|| "no GPU".to_owned()));
    let how = if shared_as == Some(SharedAs::Threads) { ", as threads" } else { "" };
    (hosts > 0).then(|| format!("{ranks} on {} with {gpus}{how}", count(hosts, "host")))
}

fn over_ranks(job: &Job, value: impl Fn(&History) -> Option<String>) -> Option<String> {
    joined(job.ranks.iter().filter_map(value))
}

/// The different ones among some texts.
fn joined(texts: impl Iterator<Item = String>) -> Option<String> {
    let texts = Vec::from_iter(texts.collect::<BTreeSet<_>>());
    (!texts.is_empty()).then(|| texts.join(" and "))
}
