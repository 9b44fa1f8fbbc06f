//! Gaps in which a rank waited for another by means that the trace does not show: a custom kernel, a store, MPI.
//!
//! Such a gap gives itself away over some steps. Its length varies, and yet it always ends at the same short distance
//! from one moment of another rank. Ranks that begin together and compute the same end together too, so some rank must
//! have begun well before the one that it waits for.

use commtrace_model::Clocks;
use commtrace_schemas::Rank;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::Study;
use super::edit::Edit;
use super::gaps::{Row, Track, middle_and_spread};

/// So many steps are needed, and no more than so many are looked at.
const LEAST_STEPS: usize = 5;
const MOST_STEPS: usize = 24;
/// A gap must take this share of a step, and vary by this share of itself.
const LEAST_OF_A_STEP: f64 = 0.005;
const LEAST_VARIATION: f64 = 0.003;
/// Its end must be within this share of its length from the other's moment, and so many times steadier than its length.
const NEAR: f64 = 0.1;
const STEADIER: f64 = 8.0;
/// How many of the nearest moments are tried.
const TRIED: usize = 32;

/// A gap of the host's, by its rank and its place in a step. It is most likely at `index` there.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Slot {
    rank: Rank,
    index: usize,
    place: u64,
}

/// The start or the end of one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Moment {
    slot: Slot,
    is_end: bool,
}

struct Tie {
    waiter: Slot,
    moment: Moment,
    /// Whether the waiter began well before the other's gap did.
    is_proved: bool,
}

struct Search<'a> {
    study: &'a Study<'a>,
    clocks: &'a Clocks,
    /// On rank 0's clock, less this.
    origin_ns: i64,
}

impl Search<'_> {
    /// Its index among the rank's gaps, its start and its end.
    fn gap(&self, Slot { rank, index, place }: Slot, step: usize) -> Option<(usize, [f64; 2])> {
        let (rows, is_it) = (|| self.study.table.in_step(rank, step), |(_, row): &(usize, &Row)| row.place == place);
        let (gap, row) = rows().nth(index).filter(is_it).or_else(|| rows().find(is_it))?;
        let end = self.clocks.aligned(rank, row.end_ns).wrapping_sub(self.origin_ns) as f64;
        Some((gap, [end - self.study.table.recorded[rank.index()][gap] as f64, end]))
    }

    fn tie(&self, waiter: Slot, moment: Moment, (length, variation): (f64, f64)) -> Option<Tie> {
        let steps = (0..self.study.steps.len()).take(MOST_STEPS);
        let pairs =
            Vec::from_iter(steps.filter_map(|step| Some([self.gap(waiter, step)?.1, self.gap(moment.slot, step)?.1])));
        let (distance, unsteadiness) =
            middle_and_spread(pairs.iter().map(|[own, other]| own[1] - other[usize::from(moment.is_end)]));
        let head_start = middle_and_spread(pairs.iter().map(|[own, other]| other[0] - own[0])).0;
        let (is_proved, comes_after) = (head_start > NEAR * length, distance > 3.0 * unsteadiness);
        let fits = if moment.is_end {
            (is_proved && distance > 0.0) || (comes_after && head_start > -NEAR * length)
        } else {
            is_proved && comes_after
        };
        // A few steps in which all is different tell more than the rest, unless they are this rank's own pauses.
        let mean_off = |value: &dyn Fn(&[[f64; 2]; 2]) -> f64| pairs.iter().map(|pair| value(pair).abs()).sum::<f64>();
        let off = [
            mean_off(&|it| it[0][1] - it[1][usize::from(moment.is_end)] - distance),
            mean_off(&|[own, _]| own[1] - own[0] - length),
        ];
        let is_steadier = STEADIER * unsteadiness < variation || STEADIER * off[0] < off[1];
        let is_tied = pairs.len() >= LEAST_STEPS && distance.abs() < NEAR * length && is_steadier;
        (is_tied && fits).then_some(Tie { waiter, moment, is_proved })
    }

    /// Those with the moments for which some rank is proved to wait.
    fn ties(&self) -> Vec<Tie> {
        let (study, pivot) = (self.study, self.study.steps.len().min(MOST_STEPS) / 2);
        let slots = study.job.ranks.iter().flat_map(|history| {
            let rows =
                study.table.in_step(history.rank, pivot).enumerate().filter(|(_, (_, row))| row.track == Track::Host);
            rows.map(|(index, (_, row))| Slot { rank: history.rank, index, place: row.place })
        });
        let slots = Vec::from_iter(slots.filter_map(|slot| Some((slot, self.gap(slot, pivot)?.1))));
        let mut moments = Vec::from_iter(
            slots
                .iter()
                .flat_map(|&(slot, times)| [0, 1].map(|at| (times[at], Moment { slot, is_end: at == 1 }, times[0]))),
        );
        moments.par_sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        let near = |&(waiter, [start, end]): &(Slot, [f64; 2])| {
            let gaps = (0..study.steps.len()).take(MOST_STEPS).filter_map(|step| self.gap(waiter, step));
            let (length, variation) = middle_and_spread(gaps.map(|(_, [start, end])| end - start));
            let before = &moments[..moments.partition_point(|it| it.0 <= end + variation / STEADIER)];
            let count = before.iter().rev().take(TRIED).take_while(|it| end - it.0 < NEAR * length).count();
            (variation > LEAST_VARIATION * length)
                .then(|| (waiter, start, (length, variation), &before[before.len() - count..]))
        };
        let long = slots.par_iter().filter(|(_, [start, end])| end - start > LEAST_OF_A_STEP * study.usual_ns());
        let long = Vec::from_par_iter(long.filter_map(near));
        // `is_tried` gets a moment, and by how much of the waiter's gap that began first.
        let ties = |is_tried: &(dyn Fn(Moment, f64) -> bool + Sync)| {
            Vec::from_par_iter(long.par_iter().flat_map_iter(|&(waiter, start, lengths, near)| {
                let is_peer = move |slot: Slot| {
                    study.peers.class_of[slot.rank.index()] == study.peers.class_of[waiter.rank.index()]
                };
                // A peer that has just done the same is past this place.
                let may_hold_up =
                    move |slot: Slot| slot.rank != waiter.rank && (slot.place == waiter.place || !is_peer(slot));
                let others = near.iter().rev().filter(move |it| may_hold_up(it.1.slot));
                others
                    .filter(move |it| is_tried(it.1, (it.2 - start) / lengths.0))
                    .filter_map(move |it| self.tie(waiter, it.1, lengths))
            }))
        };
        let proved = ties(&|_, head_start| head_start > NEAR).into_iter().filter(|tie| tie.is_proved);
        let awaited = FxHashSet::from_iter(proved.map(|tie| tie.moment));
        ties(&|moment, _| awaited.contains(&moment))
    }
}

/// Cuts the waiting out of those gaps.
pub(super) fn edit(study: &Study<'_>, clocks: &Clocks, origin_ns: i64) -> Option<Edit> {
    let search = Search { study, clocks, origin_ns };
    let mut ties = if study.steps.len() < LEAST_STEPS { Vec::new() } else { search.ties() };
    let waiters = FxHashSet::from_iter(ties.iter().map(|tie| tie.waiter));
    ties.sort_by_key(|Tie { waiter, moment, .. }| (*waiter, moment.is_end && waiters.contains(&moment.slot)));
    ties.dedup_by_key(|tie| tie.waiter);
    let (mut edit, mut gaps) =
        (Edit::new(super::Kind::Pauses), (!ties.is_empty()).then(|| study.table.recorded.clone())?);
    for (Tie { waiter, moment, .. }, step) in
        ties.iter().flat_map(|tie| (0..study.steps.len()).map(move |step| (tie, step)))
    {
        if let Some(((gap, [start, end]), (_, other))) = search.gap(*waiter, step).zip(search.gap(moment.slot, step)) {
            // A peer that came last shows how much of the gap is work.
            let from = other[usize::from(moment.is_end && moment.slot.place != waiter.place)];
            edit.set(&mut gaps, waiter.rank, gap, (end - from.max(start)) as u64);
        }
    }
    edit.ranks = ties.iter().map(|tie| tie.waiter.rank).collect();
    Some(edit)
}
