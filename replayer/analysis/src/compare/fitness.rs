//! Whether a run can be trusted to say how fast its machine is.

use std::collections::BTreeMap;

use commtrace_model::Job;
use commtrace_schemas::{EndState, Origin, Rank};
use serde::Serialize;

use super::Profile;
use crate::conditions::Placement;
use crate::findings::{CheckOptions, Diagnosis, Finding, check_briefly};
use crate::{count, fold_ranks};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Health {
    /// Why it hung, died or gave wrong data.
    pub fault: Option<String>,
    /// The ranks that ran neither to their end nor to that of the steps which were to be recorded.
    pub unfinished_ranks: Vec<Rank>,
    /// Whether it ran on `cpu` for want of a GPU.
    pub fell_back: bool,
    pub shared_gpus: bool,
    pub ops_skipped: u64,
    /// How many ranks ran where there were fewer CPU cores than ranks.
    pub crowded_ranks: u32,
}

impl Health {
    /// A job that did not run through is checked, unless its diagnosis is at hand.
    pub(super) fn of(job: &Job, diagnosis: Option<&Diagnosis>) -> Self {
        let unfinished = job.ranks.iter().filter(|it| it.end.state != EndState::Finished && !it.end.is_end_of_range());
        // Other sources may not say how a rank ended, and then it counts as finished.
        let ran_through = job.finished() && matches!(job.run.origin, Origin::Recorded | Origin::Replayed);
        let first_error = |findings: &[Finding]| findings.iter().find(|it| it.is_error()).map(|it| it.message.clone());
        let error = match diagnosis {
            _ if ran_through => None,
            Some(diagnosis) => first_error(&diagnosis.findings),
            None => first_error(&check_briefly(job, &CheckOptions::default(), |_| false).0),
        };
        Self {
            fault: job.run.failure.clone().or(error),
            unfinished_ranks: unfinished.map(|history| history.rank).collect(),
            shared_gpus: Placement::of(job).shared_as.is_some(),
            fell_back: job.run.fell_back,
            ops_skipped: job.run.ops_skipped,
            crowded_ranks: job.run.crowded_ranks,
        }
    }

    /// Whether its times are those of a whole run.
    pub fn is_whole(&self) -> bool {
        self.fault.is_none() && self.unfinished_ranks.is_empty()
    }
}

/// Why a strict gate must not pass a run, each reason as words that follow the run's name.
pub fn unfit(run: &Profile) -> Vec<String> {
    let Health { fault, unfinished_ranks, fell_back, shared_gpus, ops_skipped, crowded_ranks } = &run.health;
    let ending = match (fault, &unfinished_ranks[..]) {
        (Some(fault), _) => Some(format!("hung or failed: {fault}")),
        (None, []) => None,
        (None, [rank]) => Some(format!("did not finish on rank {rank}")),
        (None, ranks) => Some(format!("did not finish on ranks {}", fold_ranks(ranks))),
    };
    let others = [
        fell_back.then(|| "fell back to the cpu backend for want of a GPU".to_owned()),
        shared_gpus.then(|| "had ranks that shared a GPU, which makes times unlike a cluster's".to_owned()),
        (*crowded_ranks > 0).then(|| "had more ranks than CPU cores, which slows them".to_owned()),
        (*ops_skipped > 0).then(|| format!("skipped {}", count(*ops_skipped as usize, "op"))),
    ];
    ending.into_iter().chain(others.into_iter().flatten()).collect()
}

/// One sentence for each reason, however many runs it holds for.
pub(super) fn of_runs<'a>(runs: impl Iterator<Item = &'a Profile>) -> Vec<String> {
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for run in runs {
        unfit(run).into_iter().for_each(|reason| names.entry(reason).or_default().push(&run.name));
    }
    let sentences = names.into_iter().map(|(reason, names)| match names.len() - 1 {
        0 => format!("{} {reason}", names[0]),
        others => format!("{} and {} {reason}", names[0], count(others, "other run")),
    });
    sentences.collect()
}
