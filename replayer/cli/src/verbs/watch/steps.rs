//! A world's steps. Its ranks keep time with each other, so the shard of one is enough.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use commtrace_analysis::steps::slowdown::{causes_of, lasting_causes, simulated_steps};
use commtrace_analysis::steps::trend::{Pace, Slowdown, Step, Trend};
use commtrace_analysis::why::Cause;
use commtrace_model::Job;
use commtrace_report::watch::Event;
use commtrace_schemas::Rank;
use commtrace_transform::tail;

use super::cost::{Cost, measured};
use super::pulse::Pulse;

/// How many of the rank's last ops are read, at the least and at the most.
const READ_OPS: [u64; 2] = [256, 1 << 16];
/// So many steps show a pattern, where there are no marks.
const READ_STEPS: usize = 6;
/// A rank that has shown no steps in so many ops gives way to another, as a server's scheduler would.
const PATIENCE_OPS: u64 = 1024;
/// After so many steps a job is looked at for a loss that it has had from its start.
const FIRST_LOOK: usize = 14;
/// The ops of all ranks that are read for a cause, unless those are less than [`READ_STEPS`].
const MOST_OPS: u64 = 2_000_000;
/// A tail loses some steps at its edges, and the job goes on while it is read.
const SPARE_STEPS: u64 = 5;
/// Looking for causes takes no more than this share of a core.
const SHARE: f64 = 0.04;

pub(super) struct Steps {
    trend: Trend,
    witness: Option<Witness>,
    /// How many of the witness's ops are read, and about how many a step has.
    ops: u64,
    pub ops_a_step: u64,
    stepped: Instant,
    is_judged: bool,
    has_looked: bool,
    explained: (Instant, Cost),
    /// Of the slowdown that goes on.
    causes: Vec<Cause>,
}

struct Witness {
    rank: Rank,
    path: PathBuf,
    /// Its completed ops when it was chosen, and when it was last read.
    first_ops: u64,
    read_ops: Option<u64>,
    read: Instant,
}

impl Steps {
    pub fn new() -> Self {
        let (now, (trend, witness, is_judged, has_looked, causes)) = (Instant::now(), Default::default());
        let explained = (now, Cost::default());
        Self { trend, witness, ops: READ_OPS[0], ops_a_step: 0, stepped: now, is_judged, has_looked, explained, causes }
    }

    pub fn pace(&self) -> Option<Pace> {
        self.trend.pace(self.stepped.elapsed().as_secs_f64())
    }

    pub fn last_times(&self, count: usize) -> Vec<f64> {
        let steps = self.trend.steps();
        steps[steps.len().saturating_sub(count)..].iter().map(|step| step.ms).collect()
    }

    pub fn slowdown(&self) -> Option<Vec<Cause>> {
        self.trend.is_slow().then(|| self.causes.clone())
    }

    /// Reads the steps that have ended since the last time.
    pub fn poll(&mut self, pulse: &Pulse) {
        let Some(ops) = self.choose_witness(pulse) else { return };
        let Some(witness) = &mut self.witness else { return };
        // Headers may be polled less often than this, and a step's mark comes after its last op.
        let is_moving = witness.read_ops != Some(ops) || self.stepped.elapsed() < Duration::from_secs(2);
        if !is_moving && witness.read.elapsed() < Duration::from_secs(1) {
            return;
        }
        let new_ops = witness.read_ops.map_or(0, |before| ops.saturating_sub(before));
        (witness.read_ops, witness.read) = (Some(ops), Instant::now());
        let Some((trace, _)) = pulse.open(std::slice::from_ref(&witness.path), false) else { return };
        let (job, has_more) = Job::of_tails(&trace.cleaned(), self.ops.saturating_add(new_ops).min(READ_OPS[1]));
        let Some(history) = job.ranks.iter().find(|history| !history.calls.is_empty()) else { return };
        let steps = Step::all_of(&job, history);
        self.ops_a_step = history.op_count().div_ceil(steps.len().max(1)) as u64;
        let wanted = match steps.len() {
            ..READ_STEPS if has_more => 2 * self.ops,
            _ => 2 * READ_STEPS as u64 * self.ops_a_step,
        };
        self.ops = wanted.clamp(READ_OPS[0], READ_OPS[1]);
        let last = |trend: &Trend| trend.steps().last().map(|step| step.ns.end);
        let before = last(&self.trend);
        self.trend.add(steps, history.has_step_marks);
        if last(&self.trend) != before {
            (self.stepped, self.is_judged) = (Instant::now(), false);
        }
    }

    /// Returns its completed ops.
    fn choose_witness(&mut self, pulse: &Pulse) -> Option<u64> {
        let current = self.witness.as_ref().and_then(|it| Some((it, pulse.ranks().find(|rank| *rank.1 == it.path)?.2)));
        let has_steps = !self.trend.steps().is_empty();
        let busiest = || pulse.ranks().map(|(_, _, ops)| ops).max().unwrap_or(0);
        let after = match current {
            Some((_, ops)) if has_steps => return Some(ops),
            Some((_, 0)) if busiest() > 0 => current.map(|it| it.0.rank),
            Some((it, ops)) if ops < it.first_ops.saturating_add(PATIENCE_OPS.max(self.ops)) => return Some(ops),
            _ => current.map(|it| it.0.rank),
        };
        let (rank, path, ops) = pulse.ranks().min_by_key(|&(rank, ..)| (Some(rank) <= after, rank))?;
        self.witness = Some(Witness { rank, path: path.clone(), first_ops: ops, read_ops: None, read: Instant::now() });
        Some(ops)
    }

    /// A slowdown with its causes, or the end of one.
    pub fn judge(&mut self, pulse: &Pulse) -> Option<Event> {
        let (rank, (explained, mut cost)) = (self.witness.as_ref()?.rank, self.explained);
        // The first look must not hold up the first slowdown.
        let may_explain = !self.trend.is_slow() && self.causes.is_empty() || explained.elapsed() >= cost.pause(SHARE);
        if self.is_judged {
            return None;
        } else if self.trend.find_recovery() {
            return Some(Event::Recovered { from: "slowdown" });
        } else if !may_explain {
            return None;
        }
        self.is_judged = true;
        let found = if let Some(slowdown) = self.trend.find_slowdown() {
            let causes = |job: Job| causes_of(&job, rank, &slowdown);
            let causes = measured(&mut cost, || self.read_all(pulse, slowdown.first.number).map(causes));
            Some((slowdown, causes.unwrap_or_default()))
        } else if !self.has_looked && self.trend.steps().len() >= FIRST_LOOK {
            let causes = |job: Job| lasting_causes(&job, rank);
            let causes = measured(&mut cost, || self.read_all(pulse, usize::MAX).map(causes)).unwrap_or_default();
            let times = self.last_times(FIRST_LOOK - 2);
            let mended_ms = causes.first().map(|it| times.iter().sum::<f64>() / times.len() as f64 - it.gain_ms);
            mended_ms.and_then(|ms| self.trend.find_loss(ms)).map(|slowdown| (slowdown, causes))
        } else {
            return None;
        };
        (self.has_looked, self.explained) = (true, (Instant::now(), cost));
        let (Slowdown { first, step_ms, usual_step_ms }, causes) = found?;
        let (step, cause) = (self.trend.steps().last()?.number, causes.first().cloned());
        self.causes.clone_from(&causes);
        Some(Event::Slowdown { step, since_step: first.number, step_ms, usual_step_ms, cause, causes })
    }

    /// All ranks, from some steps before this one if that is not too much.
    fn read_all(&self, pulse: &Pulse, step: usize) -> Option<Job> {
        let (trace, _) = pulse.open_all(false)?;
        let since = self.trend.steps().last()?.number.saturating_sub(step) as u64;
        let (a_step, ranks) = (self.ops_a_step.max(1), u64::from(trace.run.world_size.max(1)));
        let steps = since + simulated_steps((a_step * ranks) as usize) as u64 + SPARE_STEPS;
        let ops = (a_step * steps).min((MOST_OPS / ranks).max(a_step * (READ_STEPS as u64 + SPARE_STEPS)));
        Some(tail::last(&trace, ops).unwrap_or_else(|| tail::aligned(&trace)).job)
    }
}
