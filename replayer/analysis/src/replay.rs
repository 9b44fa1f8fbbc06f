//! What came of a replay, read from the trace that it wrote. Its fields are the JSON of `replay`.

pub mod find_slow;

use std::collections::{BTreeMap, BTreeSet};

use commtrace_model::{Action, Call, GraphGaps, History, Job, Options, Plan, Return, StandIn, StepRange, custom};
use commtrace_schemas::{OpKey, OpKind, Origin, PgId, Rank, Site, StepSource};
use serde::{Serialize, Serializer};

use crate::conditions::{self, Difference, Placement, SharedAs};
use crate::findings::{Diagnosis, Finding};
use crate::kinds::KindTime;
use crate::soak::Soak;
use crate::steps::StepTime;
use crate::time::{Measures, Times};
use crate::{bandwidth, fold_ranks, start_up, steps, summary};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Completed,
    Hung,
    WrongData,
    Failed,
}

/// Counts are over all ranks and repeats.
#[derive(Debug, Serialize)]
pub struct Report {
    pub status: Status,
    /// What went wrong, unless it completed or hung.
    pub error: Option<String>,
    pub backend: String,
    pub world_size: u32,
    /// The models of the GPUs, or of the processor.
    pub hardware: Vec<String>,
    pub gpus: usize,
    pub shared_gpus: bool,
    /// How they were shared.
    pub share_gpu: Option<SharedAs>,
    /// The processes that ran ranks on GPUs.
    pub processes: usize,
    pub hosts: usize,
    pub nccl_version: Option<String>,
    pub nccl_library: Option<String>,
    /// On `torch`: its version, and the library that it ran.
    pub torch_version: Option<String>,
    pub torch_backend: Option<String>,
    /// The type of device, such as `cpu` or `cuda`.
    pub device: Option<String>,
    /// Whether every output was checked, and was right.
    pub verified: bool,
    pub ops_replayed: u64,
    pub ops_skipped: u64,
    pub waits_matched: u64,
    pub waits_unmatched: u64,
    /// Without start-up.
    pub wall_s: Option<f64>,
    /// The time in which communicators were being created or connected.
    pub start_up_s: f64,
    #[serde(flatten)]
    pub step_time: StepTime,
    #[serde(flatten, serialize_with = "as_recorded")]
    pub recorded_step_time: StepTime,
    /// The same by kind of step, where the marks tell kinds.
    pub step_kinds: Vec<KindTime>,
    pub recorded_step_kinds: Vec<KindTime>,
    /// What the job's steps are known from, and what made its trace.
    pub step_source: Option<StepSource>,
    #[serde(skip)]
    pub recorded_origin: Origin,
    /// `recorded` or `none`.
    pub pace: &'static str,
    /// What was not as in the job.
    pub differences: Vec<Difference>,
    /// What was assumed in changing the number of ranks, or the sizes.
    pub assumptions: Vec<String>,
    pub custom_ops: Vec<CustomOp>,
    /// What a reader should be told about the trace, such as traffic that is not in it.
    pub notes: Vec<String>,
    /// What each group's communicators cost here, and in the job.
    pub start_up: Vec<start_up::Row>,
    pub recorded_start_up: Vec<start_up::Row>,
    /// Where the ranks of a hung replay were seen to be.
    pub stuck: Vec<Stuck>,
    /// The diagnosis of a hung replay's own trace.
    pub findings: Vec<Finding>,
    pub op_table: Vec<bandwidth::Row>,
    /// If it was one. The table and the step time are then those of its last round.
    pub soak: Option<Soak>,
    /// On `sim`.
    pub simulation: Option<Simulated>,
}

/// What a simulation rests on, and how far off it may be.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Simulated {
    /// Where their times come from: `trace` or `network`.
    pub transfers: &'static str,
    pub bandwidth_scale: f64,
    /// With the least and the most that the transfers are likely to take.
    pub mean_step_range_ms: Option<[f64; 2]>,
    pub wall_range_s: Option<[f64; 2]>,
    pub extrapolated: bool,
    pub extrapolations: Vec<String>,
    /// What those two add to the whole run.
    #[serde(skip)]
    pub margins_s: [f64; 2],
}

fn as_recorded<S: Serializer>(time: &StepTime, serializer: S) -> Result<S::Ok, S::Error> {
    let names = ["recorded_step_ms", "recorded_mean_step_ms", "recorded_p99_step_ms"];
    serializer.collect_map(names.into_iter().zip([time.step_ms, time.mean_step_ms, time.p99_step_ms]))
}

/// The custom ops of one name and kind, and what ran them.
#[derive(Debug, Serialize)]
pub struct CustomOp {
    #[serde(flatten)]
    pub stand_in: StandIn,
    /// The user's function, if they did not run as the ordinary kind that they are like.
    pub function: Option<String>,
}

/// Ranks whose oldest unfinished call is the same.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Stuck {
    pub ranks: Vec<Rank>,
    pub pg_id: PgId,
    /// Both are absent where the ranks are creating the group.
    pub key: Option<OpKey>,
    pub kind: Option<OpKind>,
    #[serde(flatten, serialize_with = "Site::fields")]
    pub site: Option<Site>,
}

/// What was to be replayed, and how.
pub struct Setup<'a> {
    pub job: &'a Job,
    pub plan: &'a Plan,
    pub options: &'a Options,
    pub rounds: u32,
    /// How many steps are run before any is measured.
    pub warm_up: usize,
}

impl Report {
    /// [`Self::conclude`] says how the run ended.
    pub fn new(&Setup { job, plan, options, rounds, warm_up }: &Setup<'_>, run: &Job, ops_replayed: u64) -> Self {
        let measured = StepRange { start: warm_up, end: None };
        let run_plan = Plan::of_matched_ops(run, &Options { steps: measured, ..Options::default() });
        // When the steps are run again, those that warmed up are measured too.
        let left_out = if rounds > 1 { 0 } else { warm_up };
        let recorded =
            StepRange { start: options.steps.start.max(steps::step_numbers(job).start) + left_out, ..options.steps };
        let devices = || run.ranks.iter().filter_map(|history| history.device.as_ref());
        let Placement { hosts, gpus, processes, shared_as } = Placement::of(run);
        let process = run.ranks.first().map(|history| &history.process);
        Self {
            status: Status::Completed,
            error: None,
            backend: run.run.replay_backend.clone().unwrap_or_default(),
            world_size: run.run.world_size,
            hardware: devices().filter_map(|device| device.name.clone()).collect::<BTreeSet<_>>().into_iter().collect(),
            gpus,
            shared_gpus: shared_as.is_some(),
            share_gpu: shared_as,
            processes,
            hosts,
            nccl_version: process.and_then(|process| process.versions.get("nccl").cloned()),
            nccl_library: process.and_then(|process| process.library.clone()),
            torch_version: process.and_then(|process| process.versions.get("torch").cloned()),
            torch_backend: conditions::torch_backend(run).map(str::to_owned),
            device: devices().next().map(|device| device.kind.clone()),
            verified: false,
            ops_replayed,
            ops_skipped: plan.skips.len() as u64 * u64::from(rounds),
            waits_matched: waits(run, StepRange::default(), true),
            waits_unmatched: waits(job, options.steps, false) * u64::from(rounds),
            wall_s: steps::wall_s(run, warm_up),
            start_up_s: start_up::seconds(run),
            step_time: StepTime::of(run, measured),
            recorded_step_time: StepTime::of(job, recorded),
            step_kinds: StepTime::by_kind(run, measured),
            recorded_step_kinds: StepTime::by_kind(job, recorded),
            step_source: steps::source(job),
            recorded_origin: job.run.origin,
            pace: if options.pace.is_some() { "recorded" } else { "none" },
            differences: conditions::differences(job, run),
            assumptions: Vec::new(),
            custom_ops: plan.stand_ins(job).into_iter().map(|stand_in| CustomOp { stand_in, function: None }).collect(),
            notes: summary::caveats(job),
            start_up: start_up::rows(run),
            recorded_start_up: start_up::rows(job),
            stuck: stuck(run),
            findings: Vec::new(),
            op_table: bandwidth::rows(run, &Times::new(&Measures::new(run), &run_plan)),
            soak: None,
            simulation: None,
        }
    }

    pub fn add_simulation(&mut self, simulated: Simulated, run: &Job) {
        let (margins, steps) = (simulated.margins_s, steps::step_count(run).max(1) as f64);
        let around = |value: f64, unit: f64| {
            [value + margins[0].min(0.0) * unit, value + margins[1].max(0.0) * unit].map(|it| it.max(0.0))
        };
        let mean_step_range_ms = self.step_time.mean_step_ms.map(|ms| around(ms, 1e3 / steps));
        self.simulation =
            Some(Simulated { mean_step_range_ms, wall_range_s: self.wall_s.map(|it| around(it, 1.0)), ..simulated });
    }

    /// `functions` has, by name, those that ran custom ops.
    pub fn name_functions(&mut self, functions: &BTreeMap<String, String>) {
        self.custom_ops.iter_mut().for_each(|op| op.function = functions.get(&op.stand_in.name).cloned());
    }

    pub fn conclude(&mut self, status: Status, error: Option<String>, checked: bool, hang: Option<&Diagnosis>) {
        (self.status, self.error, self.verified) = (status, error, checked && status == Status::Completed);
        match hang {
            Some(diagnosis) => self.findings.clone_from(&diagnosis.findings),
            None => self.stuck.clear(),
        }
    }
}

fn stuck(run: &Job) -> Vec<Stuck> {
    let mut ranks_at = BTreeMap::<_, Vec<Rank>>::new();
    for history in &run.ranks {
        let place = history.calls.distinct().find_map(|(call, _)| {
            let (pg_id, kind) = match call.action() {
                Action::Issue(issue) if !call.is_done() => {
                    (issue.pg_id, Some(custom::recorded_kind(history.shape(issue.ops[0]))))
                }
                Action::NewGroup if call.returned() == Return::Open => (call.group()?, None),
                _ => return None,
            };
            let site = run.site(history.rank, call.stack()).cloned();
            Some(Stuck { ranks: Vec::new(), pg_id, key: call.key(), kind, site })
        });
        if let Some(place) = place {
            ranks_at.entry(place).or_default().push(history.rank);
        }
    }
    let mut stuck: Vec<_> = ranks_at.into_iter().map(|(place, ranks)| Stuck { ranks, ..place }).collect();
    stuck.sort();
    stuck
}

/// One sentence for each reason why ops are left out of a plan.
pub fn skip_reasons(job: &Job, plan: &Plan) -> Vec<String> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for skip in &plan.skips {
        by_reason.entry(&skip.reason).or_default().push(skip.participant);
    }
    let sentences = by_reason.into_iter().map(|(reason, participants)| {
        let (history, ranks) = (
            job.rank(participants[0].rank),
            participants.iter().map(|participant| participant.rank).collect::<Vec<_>>(),
        );
        let (count, ranks) = (participants.len(), fold_ranks(&ranks));
        format!(
            "{count} op(s) on rank(s) {ranks} cannot be replayed and are skipped, such as {} {}: {reason}",
            custom::recorded_kind(history.shape(participants[0].op)),
            history.call(participants[0].call).key().unwrap_or_default()
        )
    });
    sentences.collect()
}

/// What a replay at the recorded pace should say of time that the trace does not hold.
pub fn missing_gaps(job: &Job) -> Option<&'static str> {
    let on_device = |call: &Call<'_>| call.is_done() && !call.is_in_graph() && !job.is_on_host(*call);
    let eager = job.ranks.iter().flat_map(|it| it.calls.segments()).filter(|segment| segment.graph_run().is_none());
    let mut completions = eager.flat_map(|segment| segment.calls()).filter(on_device).filter_map(Call::done).peekable();
    if completions.peek().is_some() && completions.all(|done| done.done_ns.is_none()) {
        Some("the trace has no times from the GPU, so compute that the host waited for is not replayed")
    } else if job.ranks.iter().any(has_unknown_graph) {
        Some("some graphs were timed only as a whole, so compute inside a graph is not replayed for those")
    } else {
        None
    }
}

fn has_unknown_graph(history: &History) -> bool {
    let known = GraphGaps::of(history);
    history.calls.blocks().any(|(launch, _)| launch.is_opaque() && !known.knows(launch))
}

/// How many waits in these steps have an op, or how many have none.
pub fn waits(job: &Job, steps: StepRange, matched: bool) -> u64 {
    let calls = job.ranks.iter().flat_map(|history| history.calls.range(history.window(steps).0));
    calls.filter(|call| call.wait().is_some() && call.target_id().is_some() == matched).count() as u64
}
