//! What is compared besides the step: each group's bandwidth, and what start-up costs.

use std::collections::BTreeMap;

use commtrace_model::StepKind;
use commtrace_schemas::PgId;
use serde::Serialize;

use super::change::{Change, Verdict};
use super::series::Estimate;
use super::{Options, Profile, rates};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Quantity {
    /// In ms.
    StepTime,
    /// The time of all ops, in ms, where there are no steps to compare.
    OpTime,
    /// In GB/s.
    Bandwidth,
    /// In seconds.
    StartUpTime,
    /// In bytes, on the mean rank.
    StartUpMemory,
}

impl Quantity {
    pub fn name(self) -> &'static str {
        match self {
            Self::StepTime => "step time",
            Self::OpTime => "time in ops",
            Self::Bandwidth => "bus bandwidth",
            Self::StartUpTime => "start-up time",
            Self::StartUpMemory => "communicator memory",
        }
    }
}

/// One thing that was measured on both sides, or that a gate asks for.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Measure {
    pub quantity: Quantity,
    /// The group of a bandwidth, and what the job calls it.
    pub pg_id: Option<PgId>,
    pub description: Option<String>,
    /// Of a step time that is not over all steps.
    pub step_kind: Option<StepKind>,
    /// Absent if a run does not have it.
    #[serde(flatten)]
    pub change: Option<Change>,
    /// Both are null unless a gate is set on it.
    pub threshold: Option<f64>,
    pub verdict: Option<Verdict>,
}

impl Measure {
    pub(super) fn new(
        sides: [&[Profile]; 2],
        quantity: Quantity,
        change: Option<Change>,
        threshold: Option<f64>,
    ) -> Self {
        let judge = if quantity == Quantity::Bandwidth { Change::verdict_on_rate } else { Change::verdict_on_cost };
        let verdict = threshold.map(|threshold| change.map_or(Verdict::Inconclusive, |it| judge(&it, threshold)));
        // What a run did before it stopped short can be slow, but it cannot vouch for the rest.
        let are_whole = sides.into_iter().flatten().all(|run| run.health.is_whole());
        let verdict = verdict.map(|it| if are_whole || it == Verdict::Regression { it } else { Verdict::Inconclusive });
        Self { quantity, pg_id: None, description: None, step_kind: None, change, threshold, verdict }
    }

    /// `bus bandwidth of group 2 (mesh_tp)`.
    pub fn name(&self) -> String {
        let kind = self.step_kind.filter(|&kind| kind != StepKind::default());
        let what = self.quantity.name().to_owned() + &kind.map(|kind| format!(" of {kind}")).unwrap_or_default();
        let group = self.pg_id.map(|pg_id| format!(" of group {pg_id}")).unwrap_or_default();
        format!("{what}{group}{}", self.description.as_ref().map(|it| format!(" ({it})")).unwrap_or_default())
    }
}

/// The change in something that each run must have.
pub(super) fn change_in(
    sides: [&[Profile]; 2],
    options: &Options,
    estimate: impl Fn(&Profile) -> Option<Estimate>,
) -> Option<Change> {
    let [base, new] = sides.map(|runs| runs.iter().map(&estimate).collect::<Option<Vec<_>>>());
    Change::between(&base?, &new?, options.run_noise)
}

/// The group that lost most comes first.
pub(super) fn bandwidths(sides: [&[Profile]; 2], options: &Options) -> Vec<Measure> {
    let runs = Vec::from_iter(sides.into_iter().flatten());
    let timed = runs.iter().flat_map(|run| &run.groups).filter(|group| group.busbw.is_some());
    let groups = BTreeMap::from_iter(timed.map(|group| (group.pg_id, &group.description)));
    let measure = |(pg_id, description): (PgId, &Option<String>)| {
        let change = rates::like_for_like(&runs, pg_id).and_then(|rates| {
            let (base, new) = rates.split_at(sides[0].len());
            Change::between(base, new, options.run_noise)
        });
        let measure = Measure::new(sides, Quantity::Bandwidth, change, options.bandwidth_threshold);
        Measure { pg_id: Some(pg_id), description: description.clone(), ..measure }
    };
    let mut measures = Vec::from_iter(groups.into_iter().map(measure));
    if measures.is_empty() {
        measures.push(Measure::new(sides, Quantity::Bandwidth, None, options.bandwidth_threshold));
    }
    let change = |measure: &Measure| measure.change.map_or(0.0, |it| it.change);
    measures.sort_by(|a, b| change(a).total_cmp(&change(b)));
    measures
}

pub(super) fn start_up(sides: [&[Profile]; 2], options: &Options) -> [Measure; 2] {
    // A run starts up once, so only several runs give its time an interval.
    let time = change_in(sides, options, |run| Some(Estimate { value: run.start_up_s, ..Estimate::default() }));
    // Memory does not vary as times do, so no noise is assumed for it.
    let steady = Options { run_noise: Some(0.0), ..*options };
    let memory = change_in(sides, &steady, |run| Some(Estimate::exact(run.start_up_memory_bytes?.max(1) as f64)));
    [
        Measure::new(sides, Quantity::StartUpTime, time, None),
        Measure::new(sides, Quantity::StartUpMemory, memory, options.memory_threshold),
    ]
}
