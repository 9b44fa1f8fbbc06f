//! How the conditions of two runs differ: where their ranks were, their library and its settings.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_model::tuning::{DEFAULT_CONNECTIONS, MAX_CONNECTIONS, bears_on, registration};
use commtrace_model::{History, Job, Options, fold_ranks};
use commtrace_schemas::{Group, Registration};
use serde::Serialize;

use crate::count;

/// The `what` of a difference in the memory that is registered with NCCL.
pub const REGISTERED: &str = "registered memory";
/// How many hosts' ranks are spelled out.
const MAX_HOSTS: usize = 4;

/// One side is null where that run did not have the thing.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Difference {
    /// `placement`, `ranks by host`, `backend`, `torch`, `nccl`, a variable's name, or a group's `init`, `options` or
    /// `registered memory`.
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
        let [recorded, replayed] = [job, run].map(by_host);
        let unlike = |ours: &[String], theirs: &[String]| {
            let theirs = BTreeSet::from_iter(theirs);
            let mut own = ours.iter().filter(|ranks| !theirs.contains(ranks)).map(String::as_str);
            let named = Vec::from_iter(own.by_ref().take(MAX_HOSTS)).join(" | ");
            Some(if own.next().is_some() { named + " | ..." } else { named })
        };
        if recorded.len() == replayed.len() && job.ranks.iter().all(|history| history.process.host.is_some()) {
            compare("ranks by host", unlike(&recorded, &replayed), unlike(&replayed, &recorded));
        }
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
    let library = torch_backend(run).or(on_nccl.then_some("nccl"));
    let names = BTreeSet::from_iter(names);
    for name in names.into_iter().filter(|name| library.is_some_and(|library| bears_on(library, name))) {
        let [recorded, replayed] = [job, run].map(|job| over_ranks(job, |it| it.process.settings.get(name).cloned()));
        if recorded.is_some() || !is_own_default(name, replayed.as_deref(), run) {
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
        let [recorded, replayed] = [job, run].map(registered);
        compare(REGISTERED, recorded, replayed);
    }
    found
}

/// Whether a replay sets a variable so by itself, for what its placement already says.
fn is_own_default(name: &str, value: Option<&str>, run: &Job) -> bool {
    match (name, value) {
        (MAX_CONNECTIONS, Some(DEFAULT_CONNECTIONS)) => true,
        ("NCCL_SOCKET_IFNAME" | "GLOO_SOCKET_IFNAME", Some("lo")) => Placement::of(run).hosts == 1,
        _ => false,
    }
}

/// `symmetric windows on 2 groups`. A replay's groups say all that it did.
fn registered(job: &Job) -> Option<String> {
    let of = |group: &Group| match job.ranks.first().filter(|_| job.run.replay_backend.is_none()) {
        Some(first) => registration(group, &first.process),
        None => group.registered,
    };
    let kinds = [(Registration::Buffers, "buffers"), (Registration::Windows, "symmetric windows")];
    joined(kinds.into_iter().filter_map(|(kind, words)| {
        let groups = job.groups.values().filter(|group| of(group) == Some(kind)).count();
        (groups > 0).then(|| format!("{words} on {}", count(groups, "group")))
    }))
}

/// The ranks of each host, in the order of each one's first.
fn by_host(job: &Job) -> Vec<String> {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    job.ranks.iter().for_each(|history| hosts.entry(&history.process.host).or_default().push(history.rank));
    BTreeSet::from_iter(hosts.into_values()).iter().map(|ranks| fold_ranks(ranks)).collect()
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
