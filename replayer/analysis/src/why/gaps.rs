//! The gaps of the thread that does a rank's work, step by step, and what each is like.

use std::hash::BuildHasher;

use commtrace_model::{CallId, History, Instr, Job, Plan, Program, StepRange};
use commtrace_schemas::Rank;
use rayon::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::likes::Likes;
use crate::kinds::Works;
use crate::quantile::median;

/// By rank, the time of each gap of each lane, as a [`commtrace_model::sim::Scenario`] takes them.
pub(super) type Gaps = Vec<Vec<u64>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Track {
    Host,
    Stream,
}

pub(super) const TRACKS: [Track; 2] = [Track::Host, Track::Stream];

#[derive(Clone, Copy, Debug)]
pub(super) struct Row {
    /// Equal for the gaps before the n-th call from one line in a step, in any like step and on any rank.
    pub place: u64,
    /// When the host came to the call or the mark after it, on the rank's clock.
    pub end_ns: u64,
    /// That call.
    pub call: Option<CallId>,
    /// It counts from the first of the study.
    pub step: u32,
    pub track: Track,
    /// Whether the stream had this work before it came free, so that it ran beside the host's gap.
    pub is_queued: bool,
}

#[derive(Default)]
pub(super) struct RankGaps {
    pub rows: Vec<Row>,
    /// The place of the first row among the rank's [`Gaps`].
    pub first: usize,
    pub likes: Likes,
    /// How many rows come before each step.
    step_starts: Vec<u32>,
}

pub(super) struct Table {
    /// By rank.
    pub ranks: Vec<RankGaps>,
    pub recorded: Gaps,
    pub steps: usize,
}

impl Table {
    pub fn of(job: &Job, plan: &Plan, window: Option<StepRange>) -> Self {
        let steps = window.map_or(1, |it| it.end.map_or(1, |end| end - it.start));
        let works = Works::of(job);
        let of_rank = |program: &Program| {
            let all = program.lanes.iter().flatten().filter_map(|line| line.instr.gap_ns()).collect();
            let history = job.rank(program.rank);
            let likes = Likes::of(&works, history, window.map_or(0..0, |it| it.start..it.start + steps));
            (RankGaps::of(history, program, window.unwrap_or_default(), steps, likes), all)
        };
        let (ranks, recorded) = plan.programs.par_iter().map(of_rank).unzip();
        Self { ranks, recorded, steps }
    }

    /// A rank's rows, each with its place among its gaps.
    pub fn rows(&self, rank: Rank) -> impl Iterator<Item = (usize, &Row)> + Clone {
        let RankGaps { rows, first, .. } = &self.ranks[rank.index()];
        (*first..).zip(rows)
    }

    #[inline]
    pub fn in_step(&self, rank: Rank, step: usize) -> impl DoubleEndedIterator<Item = (usize, &Row)> + Clone {
        let RankGaps { rows, first, step_starts, .. } = &self.ranks[rank.index()];
        let [start, end] = [step, step + 1].map(|steps| step_starts.get(steps).map_or(rows.len(), |&at| at as usize));
        (first + start..first + end).zip(&rows[start..end])
    }

    pub fn likes(&self, rank: Rank) -> &Likes {
        &self.ranks[rank.index()].likes
    }

    pub fn row(&self, rank: Rank, gap: usize) -> Option<&Row> {
        let RankGaps { rows, first, .. } = &self.ranks[rank.index()];
        rows.get(gap.checked_sub(*first)?)
    }

    /// The host's gaps from the one in which a time falls.
    pub fn on_host_from(&self, rank: Rank, t_ns: u64) -> impl Iterator<Item = (usize, &Row)> {
        let RankGaps { rows, first, .. } = &self.ranks[rank.index()];
        let start = rows.partition_point(|row| row.end_ns < t_ns);
        (first + start..).zip(&rows[start..]).filter(|(_, row)| row.track == Track::Host)
    }

    /// By step.
    pub fn totals(&self, gaps: &Gaps, rank: Rank, track: Track) -> Vec<f64> {
        let mut totals = vec![0.0; self.steps];
        for (gap, row) in self.rows(rank).filter(|(_, row)| row.track == track) {
            totals[row.step as usize] += gaps[rank.index()][gap] as f64;
        }
        totals
    }

    /// By place, a rank's median gap over like steps. It is 0 for a place that most of those do not have.
    pub fn usual(&self, gaps: &[u64], rank: Rank) -> FxHashMap<u64, u64> {
        let mut all = Vec::from_iter(self.rows(rank).map(|(gap, row)| (row.place, gaps[gap], row.step)));
        all.sort_unstable();
        let middle = |alike: &[(u64, u64, u32)]| {
            let steps = self.likes(rank).count(alike[0].2 as usize).unwrap_or(self.steps);
            (alike.len() + (steps - 1) / 2).checked_sub(steps).and_then(|at| alike.get(at)).map_or(0, |it| it.1)
        };
        all.chunk_by(|a, b| a.0 == b.0).map(|alike| (alike[0].0, middle(alike))).collect()
    }
}

impl RankGaps {
    fn of(history: &History, program: &Program, window: StepRange, steps: usize, likes: Likes) -> Self {
        let lane = history.steps.last().map_or_else(|| history.work_lane(), |mark| mark.lane).index();
        let Some(lines) = program.lanes.get(lane) else { return Self::default() };
        let first = program.lanes[..lane].iter().flatten().filter(|line| line.instr.gap_ns().is_some()).count();
        let mut marks = history.steps[history.window(window).1].iter().filter(|mark| mark.lane.index() == lane);
        let (mut rows, mut open, mut step, mut last) = (Vec::<Row>::new(), 0, 0, (None, 0));
        let (mut cursor, mut sorts, mut counts) =
            (history.calls.cursor(), FxHashMap::default(), FxHashMap::<u64, u32>::default());
        for line in lines {
            let (sort, t_ns) = match (line.instr, line.call) {
                (Instr::Pause(_) | Instr::Compute(..), _) => {
                    let track = if matches!(line.instr, Instr::Pause(_)) { Track::Host } else { Track::Stream };
                    rows[open..].iter_mut().for_each(|row| row.is_queued = row.track == Track::Stream);
                    rows.push(Row { place: 0, end_ns: last.1, call: None, step, track, is_queued: false });
                    continue;
                }
                (Instr::Step(_) | Instr::FirstStep(_), _) => (0, marks.next().and_then(|mark| mark.t_ns)),
                (_, Some(id)) if last.0 != Some(id) => {
                    let call = cursor(id);
                    let stack = call.host_stack();
                    let sort =
                        || FxBuildHasher.hash_one((history.hash_lines(stack), std::mem::discriminant(call.action())));
                    (*sorts.entry((call.template_id(), stack)).or_insert_with(sort), call.t_ns())
                }
                _ => continue,
            };
            last = (line.call, t_ns.unwrap_or(0).max(last.1));
            let (ordinal, mut pauses) = (*counts.entry(sort).and_modify(|count| *count += 1).or_default(), 0u8);
            for row in rows[open..].iter_mut().rev() {
                pauses += u8::from(row.track == Track::Host);
                let place = FxBuildHasher.hash_one((sort, ordinal, if row.track == Track::Host { pauses } else { 0 }));
                let place = place ^ likes.class(step as usize);
                *row = Row { place, end_ns: last.1, call: line.call, ..*row };
            }
            open = rows.len();
            if matches!(line.instr, Instr::Step(_)) && (step as usize) + 1 < steps {
                step += 1;
                counts.clear();
            } else if matches!(line.instr, Instr::FirstStep(_)) {
                counts.clear();
            }
        }
        let step_starts = (0..=step).map(|step| rows.partition_point(|row| row.step < step) as u32).collect();
        Self { rows, first, likes, step_starts }
    }
}

/// The median of some values, and their standard deviation as their distances from it give it.
pub(super) fn middle_and_spread(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let mut values = Vec::from_iter(values);
    let middle = median(&mut values).unwrap_or(0.0);
    (middle, crate::quantile::spread(&values, middle))
}
