//! Why a job's steps take what they do, and what each fix would win.
//!
//! A [`Study`] is a stretch of steps that the model can run in virtual time. Each cause is an [`Edit`] of its gaps or
//! transfers. Edits are looked for in turn, the specific ones first and each in what the last has left, so that no time
//! is counted twice. A gain is what the simulation wins by that one edit. Gaps hold no waiting, so a rank that is late
//! only because it waited has nothing to edit.

mod balance;
mod cause;
mod edit;
mod gaps;
mod host_spans;
mod likes;
mod lines;
mod path;
mod pauses;
mod peers;
mod slow_links;
mod slow_ranks;
mod slow_transfers;
mod study;
mod unseen_waits;
mod untimed_delays;

pub use cause::{Cause, Kind, listed, some_ranks};
use commtrace_model::{Job, StepRange};
use commtrace_schemas::{Origin, StepSource};
use commtrace_transform::polls::without_polls;
use edit::Edit;
pub use path::{PathPart, Spent};
use rayon::prelude::*;
use serde::Serialize;
pub(crate) use study::{Study, ops_a_step};

use crate::kinds::{KindTime, Works};
use crate::steps::{self, Measured, StepTime};
use crate::time::Measures;

/// A cause is listed if it wins this share of a step.
const LEAST_GAIN: f64 = 0.01;
/// How many ops are simulated unless steps are chosen. They take about 700 MB.
const MOST_OPS: usize = 1_000_000;
/// The same for a command that has other work.
const BRIEF_OPS: usize = 50_000;
/// A simulation that is further than this from the real step gets a note.
const MOST_ERROR: f64 = 0.05;

/// Its fields are the JSON of `why`.
#[derive(Clone, Debug, Serialize)]
pub struct Why {
    #[serde(flatten)]
    pub step_time: StepTime,
    /// On the mean rank. Empty unless the marks tell kinds.
    pub step_kinds: Vec<KindTime>,
    /// With every cause mended but exposed communication.
    pub mended_step_ms: f64,
    /// As recorded, which shows how far the simulation can be trusted.
    pub simulated_step_ms: f64,
    /// The first step and the one after the last. Absent if the whole trace stands for one step.
    pub steps: Option<[usize; 2]>,
    pub step_source: Option<StepSource>,
    #[serde(skip)]
    pub origin: Origin,
    /// The costliest first.
    pub causes: Vec<Cause>,
    /// The longest part first.
    pub critical_path: Vec<PathPart>,
    pub notes: Vec<String>,
}

/// Explains the `chosen` steps, or else those after the warm-up.
pub fn why(job: &Job, chosen: Option<StepRange>) -> Result<Why, String> {
    let mut all = Vec::from_par_iter(steps::all_times_ms(job));
    let measured = Measured::of(job, &mut all, chosen);
    explain(job, &measured, if chosen.is_some() { usize::MAX } else { MOST_OPS })
}

/// The same in fewer ops.
pub fn briefly(measures: &Measures<'_>, chosen: Option<StepRange>) -> Option<Why> {
    let (job, mut all) = (measures.job, Vec::from_par_iter(measures.steps_ms()));
    let measured = Measured::of(job, &mut all, chosen);
    (!measured.0.is_empty() || job.op_count() <= BRIEF_OPS).then(|| explain(job, &measured, BRIEF_OPS).ok())?
}

fn explain(job: &Job, measured: &Measured, most_ops: usize) -> Result<Why, String> {
    let at_work = without_polls(job);
    let job = at_work.as_ref().unwrap_or(job);
    let window = study::window(job, measured, most_ops);
    let study = Study::new(job, window).ok_or("the trace has no times, so it cannot say where they went")?;
    let (recorded, (mut causes, mended_gain_ms)) = (study.recorded(), study.causes());
    let free = Edit::of_transfers(Kind::ExposedCommunication, study.transfers.scaled(&study.plan, |_| 0.0));
    let (critical_path, gain_ms) = rayon::join(|| path::fold(&study, recorded), || study.gain_ms(&[&free]));
    let site = critical_path.iter().find(|it| it.spent == Spent::Transfer).and_then(|it| it.site.clone());
    causes.extend(
        (gain_ms >= LEAST_GAIN * study.mean_ms()).then(|| Cause::new(&study, Edit { site, ..free }, gain_ms, None)),
    );
    causes.sort_by(|a, b| b.gain_ms.total_cmp(&a.gain_ms));
    let simulated_step_ms = study.simulated_ms();
    let mut notes = study.notes();
    if let Some((window, all)) = window
        .zip(measured.range())
        .filter(|(window, all)| window.start > all.start || window.end.map(|end| end + 1) < all.end)
    {
        let [window, all] = [window, all].map(|it| format!("{}..{}", it.start, it.end.unwrap_or(0)));
        notes.push(format!("steps {window} stand for steps {all}; --steps chooses others, or more"));
    }
    let untimed_ms: f64 = causes.iter().filter(|it| it.kind == Kind::UntimedDelays).map(|it| it.gain_ms).sum();
    if study.error() - untimed_ms / study.mean_ms() > MOST_ERROR {
        notes.push("the simulation of the job as it ran is over 5% off, so take the gains as rough".to_owned());
    }
    Ok(Why {
        step_time: study.step_time,
        step_kinds: Works::of(job).times(measured.0.iter().copied(), window.unwrap_or_default()),
        mended_step_ms: (study.mean_ms() - mended_gain_ms).max(0.0),
        simulated_step_ms,
        steps: window.map(|it| [it.start, it.end.unwrap_or(it.start)]),
        step_source: steps::source(job),
        origin: job.run.origin,
        causes,
        critical_path,
        notes,
    })
}

/// Whether [`causes`] costs little beside reading the job.
pub(crate) fn is_quick(job: &Job) -> bool {
    job.op_count() <= BRIEF_OPS
}

/// The causes of [`briefly`] alone, without exposed communication.
pub(crate) fn causes(job: &Job, measured: &Measured) -> Vec<Cause> {
    let at_work = without_polls(job);
    let job = at_work.as_ref().unwrap_or(job);
    let study = study::window(job, measured, BRIEF_OPS).and_then(|window| Study::new(job, Some(window)));
    study.map_or_else(Vec::new, |study| study.causes().0)
}

impl Study<'_> {
    /// Those up to the slow ranks', and the gaps that they leave.
    fn first_edits(&self) -> (Vec<Edit>, gaps::Gaps) {
        let mut gaps = self.table.recorded.clone();
        let mut edits = host_spans::edits(self, &mut gaps);
        edits.extend(slow_ranks::edits(self, &mut gaps));
        (edits, gaps)
    }

    /// The slow ranks whose own gaps run over their peers' by at least this share of the steps' time.
    pub fn slow_ranks(&self, least_share: f64) -> impl Iterator<Item = impl FnOnce() -> Cause> {
        let edits = self.first_edits().0.into_iter().filter(|edit| edit.kind == Kind::SlowRank);
        edits.filter(move |edit| edit.most_gain_ms(self) >= least_share * self.mean_ms()).map(|edit| {
            || {
                let gain_ms = self.gain_ms(&[&edit]);
                Cause::new(self, edit, gain_ms, None)
            }
        })
    }

    /// With what they win together.
    fn causes(&self) -> (Vec<Cause>, f64) {
        let ((mut causes, gain_ms), untimed) = (self.simulated_causes(), untimed_delays::cause(self));
        let gain_ms = gain_ms + untimed.as_ref().map_or(0.0, |it| it.gain_ms);
        causes.extend(untimed);
        (causes, gain_ms)
    }

    /// The same for those that are edits.
    fn simulated_causes(&self) -> (Vec<Cause>, f64) {
        let (mut edits, mut gaps) = self.first_edits();
        edits.extend([pauses::edit, balance::stages, balance::work].iter().filter_map(|find| find(self, &mut gaps)));
        edits.extend(slow_links::edit(self, slow_transfers::edit(self)));
        let least_ms = LEAST_GAIN * self.mean_ms();
        edits.retain(|edit| edit.most_gain_ms(self) >= least_ms);
        if edits.is_empty() {
            return (Vec::new(), 0.0);
        }
        let without =
            |left_out: usize| Vec::from_iter(edits.iter().enumerate().filter(|it| it.0 != left_out).map(|it| it.1));
        let alone = || Vec::from_par_iter(edits.par_iter().map(|edit| self.gain_ms(&[edit])));
        let (alone, all_ms) = rayon::join(alone, || (edits.len() > 1).then(|| self.gain_ms(&without(usize::MAX))));
        let all_ms = all_ms.unwrap_or(alone[0]);
        // One cause can hide another.
        let is_hidden = |at: usize| alone[at] < least_ms && all_ms - alone.iter().sum::<f64>() >= least_ms;
        let last = |at| is_hidden(at).then(|| all_ms - self.gain_ms(&without(at))).filter(|&ms| ms >= least_ms);
        let lasts = Vec::from_par_iter((0..edits.len()).into_par_iter().map(last));
        let tried = edits.len();
        let listed =
            edits.into_iter().zip(alone).zip(lasts).filter(|((_, ms), last)| *ms >= least_ms || last.is_some());
        let listed = Vec::from_iter(listed);
        let all_ms = match &listed[..] {
            [((_, alone_ms), _)] => *alone_ms,
            all if all.len() == tried => all_ms,
            all => self.gain_ms(&Vec::from_iter(all.iter().map(|((edit, _), _)| edit))),
        };
        (listed.into_iter().map(|((edit, gain_ms), last)| Cause::new(self, edit, gain_ms, last)).collect(), all_ms)
    }
}
