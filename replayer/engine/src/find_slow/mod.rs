//! `replay --find-slow`: runs the rounds that the search of [`commtrace_analysis::replay::find_slow`] asks for.
//!
//! A part of an allocation cannot run the whole job, whose pipeline may need every host. So a pair of hosts runs a
//! sample of the job's ops, which is the same for all pairs. Each launch is a small trace, made for its rounds, and
//! replayed by the usual workers.

mod allocation;
mod probe;
mod sample;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allocation::Allocation;
use commtrace_analysis::replay::find_slow::{Evidence, Report, Round, Search, Setup};
use commtrace_model::{Job, Options, Plan, StepRange};
use probe::Probe;
use sample::{Sample, Traffic};

use crate::cluster::Cluster;
use crate::replay::{Hardware, Log};
use crate::script::Scripts;
use crate::{Error, RunConfig, Watcher};

/// Each field is the flag of its name.
pub struct Request {
    pub hardware: Hardware,
    pub ranks: Option<u32>,
    pub scale_sizes: Option<f64>,
    pub steps: StepRange,
    /// How often a trial times the sample, after one pass that warms up.
    pub repeat: u32,
    pub hang_timeout: Duration,
    pub slow_factor: f64,
    pub all_links: bool,
}

/// If `watcher` cancels it, the report is of the launches before.
pub fn run(
    job: &Job,
    request: &Request,
    cluster: &Cluster,
    watcher: &Watcher<'_>,
    log: &dyn Log,
) -> Result<Report, Error> {
    let traffic = Traffic::of(job, request.steps);
    let allocation = Allocation::new(cluster, request, &traffic, log)?;
    let sample = Sample::new(&traffic, allocation.ranks_per_host, allocation.refuses(), request.scale_sizes, log)?;
    let used = traffic.links(&allocation.names);
    let search = Search::new(allocation.names.len(), request.slow_factor, &used, request.all_links);
    let mut evidence = Evidence { absences: allocation.without_gpus(), ..Evidence::default() };
    while let rounds @ [_, ..] = &search.next(&evidence)[..] {
        log.note(&announcement(&evidence, rounds));
        let probe = Probe::new(&sample, request.repeat, rounds, allocation.keeper_of_store());
        let job = Job::of(&probe.trace(job));
        let options = Options { refuses: Some(allocation.refuses()), ..Options::default() };
        let plan = Plan::new(&job, &options);
        let scripts = Scripts::new(&job, &plan, &options, allocation.backend(), !request.hardware.default_settings);
        let config = RunConfig { time_every_op: true, hang_timeout: request.hang_timeout, ..RunConfig::default() };
        let attempt = allocation.layout(&probe.hosts).attempt(&scripts, config, watcher)?;
        if watcher.cancelled.load(Relaxed) {
            break;
        }
        let absences = allocation.absences(&probe.hosts, &attempt)?;
        evidence.add(probe.readings(&attempt, &absences), absences);
        if allocation.keeper_of_store().is_some_and(|host| evidence.absent().contains_key(&host)) {
            log.warn("torch's ranks meet on the first host, so the others cannot be tried; run it again without that");
            break;
        }
    }
    let setup = Setup {
        backend: allocation.backend().to_owned(),
        ranks_per_host: allocation.ranks_per_host,
        shared_gpus: allocation.shares_gpus,
        sample: sample.describe(),
        hosts: allocation.names,
    };
    Ok(Report::new(&search, &evidence, setup))
}

fn announcement(evidence: &Evidence, rounds: &[Round]) -> String {
    let (first, pairs) = (evidence.rounds + 1, rounds.iter().map(Vec::len).sum());
    let which = match rounds.len() {
        1 => format!("round {first} has"),
        count => format!("rounds {first} to {} have", evidence.rounds + count),
    };
    format!("{which} {}", commtrace_analysis::count(pairs, "trial"))
}
