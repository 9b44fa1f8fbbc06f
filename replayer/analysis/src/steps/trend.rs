//! The steps of a running job, in a fixed amount of memory, and whether they have got slower.

use std::ops::Range;

use commtrace_model::{History, Job, StepWork};
use commtrace_schemas::EndState;
use serde::Serialize;

use super::StepEnds;
use crate::kinds::Works;
use crate::quantile::median;
use crate::warm_up::warm_up;

const KEPT_STEPS: usize = 512;
/// The last so many steps are set against those before. The longer stretches are for steps that are short or uneven.
const STRETCHES: [usize; 7] = [8, 12, 16, 32, 64, 128, 256];
const LEAST_BEFORE: usize = 5;
/// A slowdown costs this share of a step, so many standard errors, and in all more than a host's scheduling does.
pub(super) const LEAST_LOSS: f64 = 0.1;
const STANDARD_ERRORS: f64 = 5.0;
const LEAST_LOST_MS: f64 = 60.0;
/// The present is so many steps.
pub(super) const RECENT: usize = 12;

/// A step of one rank, on that rank's clock.
#[derive(Clone, Debug)]
pub struct Step {
    pub number: usize,
    pub ns: Range<u64>,
    /// Without start-up and idle time.
    pub ms: f64,
    work: StepWork,
}

impl Step {
    /// A rank's whole steps. The last of a running rank is left out where its device may not have got through it.
    pub fn all_of(job: &Job, history: &History) -> Vec<Self> {
        let ends = StepEnds::of(job, history);
        let (left_out, mut spans) = (ends.left_out(history), ends.spans(history));
        let may_lag = history.device.as_ref().is_some_and(|device| device.tracks_completion);
        if history.end.state == EndState::Running && (may_lag || !history.has_step_marks) {
            spans.pop();
        }
        let step = |span: super::StepSpan| {
            let (number, ms) = (span.number, span.ms(&left_out));
            let calls = history.window(commtrace_model::StepRange { start: number, end: Some(number + 1) }).0.len();
            // Without marks, an outer loop may show only later, and its rounds are then the steps.
            let by_calls = StepWork { tokens: Some(calls as u64), ..StepWork::default() };
            let work = if history.has_step_marks { history.step_work(number) } else { by_calls };
            Self { number, ns: span.ns, ms, work }
        };
        spans.into_iter().filter(|span| span.is_whole).map(step).collect()
    }

    pub(super) fn middle_ns(&self) -> u64 {
        self.ns.start.midpoint(self.ns.end)
    }
}

/// How the job goes at present.
#[derive(Clone, Debug, Serialize)]
pub struct Pace {
    /// How many steps have ended.
    pub steps: usize,
    pub steps_per_s: f64,
    /// The median of the last few.
    pub step_ms: f64,
    /// That of all which are kept, or during a slowdown that from before it.
    pub usual_step_ms: f64,
}

#[derive(Clone, Debug)]
pub struct Slowdown {
    pub first: Step,
    pub step_ms: f64,
    pub usual_step_ms: f64,
}

#[derive(Default)]
pub struct Trend {
    steps: Vec<Step>,
    /// Steps before this one are from before the last change.
    compared_from: usize,
    /// The first of the slowdowns that go on.
    slowdown: Option<Slowdown>,
}

impl Trend {
    /// Takes the new ones of a rank's last steps. Steps without marks have no numbers of their own, and are counted.
    pub fn add(&mut self, steps: Vec<Step>, are_marked: bool) {
        for step in steps {
            match self.steps.last() {
                Some(last) if step.middle_ns() <= last.ns.end => {}
                Some(last) if !are_marked => self.steps.push(Step { number: last.number + 1, ..step }),
                // The job has begun to mark its steps in a better way.
                Some(last) if step.number <= last.number => *self = Self { steps: vec![step], ..Self::default() },
                _ => self.steps.push(step),
            }
        }
        self.steps.drain(..self.steps.len().saturating_sub(KEPT_STEPS));
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    pub fn is_slow(&self) -> bool {
        self.slowdown.is_some()
    }

    /// `still_s` is for how long no step has ended.
    pub fn pace(&self, still_s: f64) -> Option<Pace> {
        let (last, recent) = (self.steps.last()?, last_of(&self.steps, RECENT));
        let middle = |steps: &[Step]| median(&mut Vec::from_iter(steps.iter().map(|step| step.ms)));
        let (count, seconds) = (recent.len() as f64, last.ns.end.saturating_sub(recent[0].ns.start) as f64 / 1e9);
        let overdue_s = (still_s - (2.0 * seconds / count).max(2.0)).max(0.0);
        Some(Pace {
            steps: last.number + 1,
            steps_per_s: if overdue_s > 0.0 || seconds == 0.0 { 0.0 } else { count / seconds },
            step_ms: middle(recent)?,
            usual_step_ms: self.slowdown.as_ref().map(|it| it.usual_step_ms).or_else(|| middle(&self.steps))?,
        })
    }

    /// A slowdown that has not been given before.
    pub fn find_slowdown(&mut self) -> Option<Slowdown> {
        let (steps, times) = self.compared();
        let (first, step_ms, usual_step_ms) = STRETCHES.into_iter().find_map(|length| slow_end(&times, length))?;
        let slowdown = Slowdown { first: steps[first].clone(), step_ms, usual_step_ms };
        self.compared_from = slowdown.first.number;
        self.slowdown.get_or_insert_with(|| slowdown.clone());
        Some(slowdown)
    }

    /// The slowdown of a job whose steps have always been as they are, and would take `mended_ms` without its causes.
    pub fn find_loss(&mut self, mended_ms: f64) -> Option<Slowdown> {
        let (steps, times) = self.compared();
        let (first, step_ms) = (steps.first()?.clone(), Level::of(last_of(&times, RECENT), 2).mean);
        let is_new = self.slowdown.is_none() && step_ms >= mended_ms * (1.0 + LEAST_LOSS);
        is_new.then(|| self.slowdown.insert(Slowdown { first, step_ms, usual_step_ms: mended_ms }).clone())
    }

    /// Whether a slowdown has just ended: two thirds of its loss are gone.
    pub fn find_recovery(&mut self) -> bool {
        let Some(Slowdown { step_ms, usual_step_ms, .. }) = self.slowdown else { return false };
        let (steps, times) = self.compared();
        let is_over = times.len() >= RECENT
            && Level::of(last_of(&times, RECENT), 2).mean < usual_step_ms + (step_ms - usual_step_ms) / 3.0;
        if is_over {
            (self.compared_from, self.slowdown) = (last_of(steps, STRETCHES[0])[0].number, None);
        }
        is_over
    }

    /// The steps since the last change, and their times as if all had the same work.
    fn compared(&self) -> (&[Step], Vec<f64>) {
        let steps = &self.steps[self.steps.partition_point(|step| step.number < self.compared_from)..];
        let works = Works::from_iter(steps.iter().map(|step| (step.number, step.work)));
        (steps, works.levelled(&Vec::from_iter(steps.iter().map(|step| (step.number, step.ms)))))
    }
}

pub(super) fn last_of<T>(all: &[T], count: usize) -> &[T] {
    &all[all.len().saturating_sub(count)..]
}

/// Some times without their longest, so that a checkpoint or an evaluation now and then changes nothing.
struct Level {
    mean: f64,
    deviation: f64,
    longest: f64,
    count: f64,
}

impl Level {
    /// It leaves out an eighth, and at least `dropped`.
    fn of(times: &[f64], dropped: usize) -> Self {
        let mut kept = times.to_vec();
        kept.sort_by(f64::total_cmp);
        kept.truncate(times.len().saturating_sub(dropped.max(times.len() / 8)).max(1));
        let count = kept.len() as f64;
        let mean = kept.iter().sum::<f64>() / count;
        let deviation = (kept.iter().map(|ms| (ms - mean).powi(2)).sum::<f64>() / count).sqrt();
        Self { mean, deviation, longest: kept.last().copied().unwrap_or(0.0), count }
    }
}

/// If the last `length` times are slow: the index at which that began, and the levels after and before it.
fn slow_end(times: &[f64], length: usize) -> Option<(usize, f64, f64)> {
    let levels = |first: usize| {
        // Far fewer steps than the stretch has may lack what comes back every so often.
        let is_enough = first >= LEAST_BEFORE.max(times.len() / 3);
        let before = times.get(warm_up(&times[..first])..first).filter(|_| is_enough)?;
        Some((Level::of(before, 1), Level::of(&times[first..], 2)))
    };
    let (usual, now) = levels(times.len().checked_sub(length)?)
        .filter(|(usual, now)| now.mean >= usual.mean * (1.0 + LEAST_LOSS / 2.0))?;
    // The stretch may begin with usual steps, which must not pull its start back.
    let later = last_of(times, length / 2).iter().map(|ms| ms.min(now.longest)).sum::<f64>() / (length / 2) as f64;
    let halfway = usual.mean.midpoint(now.mean.max(later));
    let gains = times.iter().rev().scan(0.0, |sum, ms| {
        *sum += ms.min(now.longest) - halfway;
        Some(*sum)
    });
    let (length, _) = (1..).zip(gains).max_by(|a, b| a.1.total_cmp(&b.1))?;
    let (usual, now) = levels(times.len() - length).filter(|_| length >= STRETCHES[0])?;
    let (loss, error) = (now.mean - usual.mean, usual.deviation * (1.0 / usual.count + 1.0 / now.count).sqrt());
    let goes_on = Level::of(last_of(times, length / 2), 0).mean > usual.mean + loss / 2.0;
    let least = (LEAST_LOSS * usual.mean).max(STANDARD_ERRORS * error).max(LEAST_LOST_MS / now.count);
    (goes_on && loss >= least).then_some((times.len() - length, now.mean, usual.mean))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is found in 400 steps with 4% of noise: the step at which, and a slowdown's first step.
    fn changes(ms: impl Fn(usize) -> f64) -> Vec<(usize, Option<usize>)> {
        let (mut trend, mut found, mut end_ns) = (Trend::default(), Vec::new(), 0);
        for number in 1..400 {
            let ms = ms(number) * (1.0 + (number * 7919 % 13) as f64 / 300.0);
            let ns = end_ns..end_ns + (ms * 1e6) as u64;
            end_ns = ns.end;
            trend.add(vec![Step { number, ns, ms, work: StepWork::default() }], true);
            found.extend(trend.find_recovery().then_some((number, None)));
            found.extend(trend.find_slowdown().map(|it| (number, Some(it.first.number))));
        }
        found
    }

    #[test]
    fn a_slowdown_is_found_once_and_soon_and_so_is_its_end() {
        let found = changes(|step| if (50..200).contains(&step) { 115.0 } else { 100.0 });
        assert!(matches!(found[..], [(57..=62, Some(50)), (200..=215, None)]), "{found:?}");
        let found = changes(|step| if step >= 51 && step % 3 == 0 { 200.0 } else { 100.0 });
        assert!(matches!(found[..], [(..=70, Some(51))]), "{found:?}");
    }

    #[test]
    fn warm_up_checkpoints_and_brief_hitches_are_no_slowdown() {
        assert_eq!(changes(|step| 100.0 + 900.0 / (step * step) as f64), []);
        assert_eq!(changes(|step| if (100..103).contains(&step) { 300.0 } else { 100.0 }), []);
        for period in [2, 3, 4, 5, 6, 7, 8, 10, 16, 50] {
            assert_eq!(changes(|step| if step % period == 0 { 60_000.0 } else { 100.0 }), [], "{period}");
        }
    }
}
