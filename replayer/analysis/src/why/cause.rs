//! A cause of slowness, as users are told of it.

use std::collections::BTreeSet;

use commtrace_model::CallId;
use commtrace_schemas::{Rank, Site};
use serde::Serialize;

use super::Study;
use super::edit::Edit;
use crate::count;
use crate::findings::words::{duration, ranks};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    SlowRank,
    UnevenStages,
    UnevenWork,
    GcPauses,
    Pauses,
    InputWait,
    SlowTransfers,
    UntimedDelays,
    ExposedCommunication,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cause {
    pub kind: Kind,
    /// What this one fix takes off the mean step.
    pub gain_ms: f64,
    /// Empty if it is everybody's.
    pub ranks: Vec<Rank>,
    pub hosts: Vec<String>,
    pub steps: Vec<usize>,
    /// Where the time is lost, or else the call that comes after that.
    #[serde(flatten, serialize_with = "Site::fields")]
    pub site: Option<Site>,
    pub message: String,
    pub advice: &'static str,
    /// Whether some steps are free of it.
    #[serde(skip)]
    pub is_partial: bool,
    /// The call that ends the gap which loses most.
    #[serde(skip)]
    pub(crate) before: Option<(Rank, CallId)>,
}

impl Cause {
    /// `last_gain_ms` is what it wins once the others are mended, if they hide it.
    pub(super) fn new(study: &Study<'_>, edit: Edit, gain_ms: f64, last_gain_ms: Option<f64>) -> Self {
        let (Edit { kind, ranks, steps, mut site, before, mut message, .. }, job) = (edit, study.job);
        let mut steps = Vec::from_iter(steps.into_iter().map(|step| study.steps.start + step));
        if kind == Kind::ExposedCommunication {
            message =
                "This much of a step is transfers that no compute hides. No faster network can win more.".to_owned();
            steps = study.steps.clone().collect();
        }
        if let Some((rank, call)) = before.filter(|_| site.is_none()) {
            let call = job.rank(rank).call(call);
            site = job.site(rank, call.host_stack()).cloned();
            message.extend(site.as_ref().map(|_| " The time is lost before the call at that line."));
        }
        message.extend(
            last_gain_ms
                .map(|ms| format!(" Once the other causes are mended, it costs {}.", duration((ms * 1e6) as u64))),
        );
        let hosts = BTreeSet::from_iter(ranks.iter().filter_map(|&rank| job.rank(rank).process.host.clone()));
        let is_partial = steps.len() < study.steps.len();
        Self {
            kind,
            gain_ms,
            is_partial,
            ranks,
            hosts: hosts.into_iter().collect(),
            steps,
            site,
            message,
            advice: kind.advice(),
            before,
        }
    }
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::SlowRank => "slow_rank",
            Self::UnevenStages => "uneven_stages",
            Self::UnevenWork => "uneven_work",
            Self::GcPauses => "gc_pauses",
            Self::Pauses => "pauses",
            Self::InputWait => "input_wait",
            Self::SlowTransfers => "slow_transfers",
            Self::UntimedDelays => "untimed_delays",
            Self::ExposedCommunication => "exposed_communication",
        }
    }

    fn advice(self) -> &'static str {
        match self {
            Self::SlowRank => {
                "Compare this rank's GPU clocks, CPU load and input sizes with its peers'. \
                 If it stays with the host, replace the host."
            }
            Self::UnevenStages => {
                "Move layers off the heavy stage. The first stage also has the embedding, and the last the loss."
            }
            Self::UnevenWork => {
                "Give ranks equal work in each step: pack or sort sequences by length, or balance the experts' load."
            }
            Self::GcPauses => {
                "Call gc.freeze() after set-up, or gc.disable() and then gc.collect() on all ranks in the same step."
            }
            Self::Pauses => {
                "Move checkpoints, logging and evaluation off the training thread, or do them less often. \
                 Avoid recompiling."
            }
            Self::InputWait => {
                "Raise the DataLoader's num_workers and prefetch_factor, set persistent_workers, or move the data nearer."
            }
            Self::SlowTransfers => "Check these hosts' links and NICs, and what else used the network in these steps.",
            Self::UntimedDelays => "Record with --timing on, which times every step, to see where.",
            Self::ExposedCommunication => {
                "Overlap these ops with compute, or send fewer bytes. `replay --backend sim` tries another network."
            }
        }
    }
}

/// `ranks 8-15`, or `40 ranks` where they are too scattered to list.
pub fn some_ranks(all: &[Rank]) -> String {
    listed(ranks(all), all.len(), "rank")
}

/// A list of `number` things, or only how many they are where it is too long.
pub fn listed(text: String, number: usize, noun: &str) -> String {
    const MAX_LISTED: usize = 8;
    if text.split(", ").count() > MAX_LISTED { count(number, noun) } else { text }
}
