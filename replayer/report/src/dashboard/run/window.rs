//! Chooses the ranks and the stretch of time that a timeline has room for.
//!
//! A whole step of some ranks says more than a sliver of all, so ranks give way first. Those that are to blame or late
//! stay, and the rest are spread evenly. The stretch lies around the point where the ranks part, or else begins with
//! the middle step.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_analysis::findings::Finding;
use commtrace_analysis::steps::step_numbers;
use commtrace_analysis::time::timeline::{Bar, Timeline, What};
use commtrace_model::{CallId, Job, StepRange};
use commtrace_schemas::Rank;
use rayon::prelude::*;

/// A rank that is shown gets room for at least so many bars.
const LEAST_BARS: usize = 40;
/// So many ranks are shown if there is room for their least bars.
const FEW_RANKS: usize = 8;
/// How many ops the first view has on each side of the parting.
const NEIGHBOURS: usize = 4;

pub(super) struct Wish<'a> {
    /// The ranks that matter most, in that order.
    pub notable: &'a [Rank],
    pub error: Option<&'a Finding>,
    pub steps: StepRange,
}

pub(super) struct Window {
    pub ranks: Vec<Excerpt>,
    /// The times between which these ranks lack nothing, and those at which the page opens.
    pub held: [u64; 2],
    pub view: [u64; 2],
    pub is_whole: bool,
}

pub(super) struct Excerpt {
    pub rank: Rank,
    pub is_culprit: bool,
    pub bars: Vec<Bar>,
    /// The bar at which it parts from the others.
    pub parting: Option<Bar>,
}

/// What the choice of a stretch needs to know of a rank.
struct Outline {
    rank: Rank,
    is_culprit: bool,
    parting: Option<Parting>,
    /// When the first of the steps to be shown begins, and when the last ends.
    steps_ns: [Option<u64>; 2],
    end_ns: u64,
    is_whole: bool,
    /// All of them. Many long ranks' would fill the memory, so those are made again once the stretch is known.
    bars: Option<Vec<Bar>>,
}

#[derive(Clone, Copy)]
struct Parting {
    bar: Bar,
    view: [u64; 2],
}

pub(super) fn choose(job: &Job, timeline: &Timeline<'_>, wish: &Wish<'_>, most_bars: usize) -> Window {
    let numbers = step_numbers(job);
    let is_chosen = wish.steps != StepRange::default();
    let first = if is_chosen { wish.steps.start.max(numbers.start) } else { numbers.start + numbers.len() / 2 };
    let last = if is_chosen { wish.steps.end.unwrap_or(numbers.end).saturating_sub(1) } else { first };
    let anchors = BTreeMap::from_iter(wish.error.iter().flat_map(|error| error.parting()).copied());
    let ranks = ranks(job, timeline, wish, most_bars);
    let (room, are_few) = ((most_bars / ranks.len().max(1)).max(LEAST_BARS), ranks.len() <= FEW_RANKS);
    let outline = |(rank, bars): (Rank, Option<Vec<Bar>>)| {
        let bars = bars.unwrap_or_else(|| timeline.bars(rank));
        let step = |number| bars.iter().find(|bar| bar.what == What::Step(number));
        let parting = parting(job, rank, &bars, anchors.get(&rank).copied());
        Outline {
            rank,
            is_culprit: wish.error.is_some_and(|it| it.culprits.binary_search(&rank).is_ok()),
            parting: parting.map(|bar| Parting { bar, view: around(&bars, bar) }),
            steps_ns: [step(first).map(|bar| bar.start_ns), step(last).map(|bar| bar.end_ns)],
            end_ns: bars.iter().map(|bar| bar.end_ns).max().unwrap_or(0),
            is_whole: bars.len() <= room,
            bars: (are_few || bars.len() <= 2 * room).then_some(bars),
        }
    };
    let ranks = Vec::from_par_iter(ranks.into_par_iter().map(outline));
    let (end_ns, is_whole) = (ranks.iter().map(|it| it.end_ns).max().unwrap_or(0), ranks.iter().all(|it| it.is_whole));
    let steps_ns = |at: usize| ranks.iter().filter_map(move |it| it.steps_ns[at]);
    let step = steps_ns(0).min().zip(steps_ns(1).max());
    // A culprit that stalled parts from the others when they begin to wait, and not at its end.
    let parted = ranks.iter().filter_map(|it| Some((it.is_culprit, it.parting?))).filter(|_| !is_chosen);
    let parted = parted.min_by_key(|&(is_culprit, it)| (it.bar.what == What::End, !is_culprit, it.bar.start_ns));
    let parted = parted.map(|(_, parting)| parting);

    let (focus_ns, before) = parted.map_or((step.map_or(0, |it| it.0), 0), |it| (it.bar.start_ns, room * 2 / 3));
    let excerpt = |Outline { rank, is_culprit, parting, bars, .. }| {
        let (mut bars, mut held) = (bars.unwrap_or_else(|| timeline.bars(rank)), [0, end_ns]);
        if let Some(surplus @ 1..) = bars.len().checked_sub(room) {
            let from = bars.partition_point(|bar| bar.start_ns < focus_ns).saturating_sub(before).min(surplus);
            held[0] = if from > 0 { bars[from].start_ns.min(focus_ns) } else { 0 };
            held[1] = bars.get(from + room).map_or(end_ns, |bar| bar.start_ns.max(focus_ns));
        }
        keep_within(&mut bars, held);
        (Excerpt { rank, is_culprit, bars, parting: parting.map(|it| it.bar) }, held)
    };
    let (mut ranks, each): (Vec<_>, Vec<_>) = ranks.into_par_iter().map(excerpt).unzip();
    let held = each.into_iter().fold([0, end_ns], |all, own| [all[0].max(own[0]), all[1].min(own[1])]);
    for Excerpt { bars, .. } in &mut ranks {
        keep_within(bars, held);
        bars.truncate(2 * room);
    }
    let view = parted.map(|it| it.view).or(step.map(<[u64; 2]>::from)).unwrap_or(held);
    Window { ranks, held, view: view.map(|at| at.max(held[0]).min(held[1])), is_whole }
}

fn keep_within(bars: &mut Vec<Bar>, [from_ns, to_ns]: [u64; 2]) {
    *bars = bars.iter().filter(|bar| bar.end_ns >= from_ns && bar.start_ns <= to_ns).copied().collect();
}

/// Each with its bars, if it took those to choose.
fn ranks(job: &Job, timeline: &Timeline<'_>, wish: &Wish<'_>, most_bars: usize) -> Vec<(Rank, Option<Vec<Bar>>)> {
    let world = job.ranks.len();
    let Some(busiest) = job.ranks.iter().max_by_key(|history| history.calls.len()) else { return Vec::new() };
    let steps =
        if wish.steps == StepRange::default() { 2 } else { wish.steps.end.unwrap_or(usize::MAX) - wish.steps.start };
    let (least, all_steps) = ((most_bars / LEAST_BARS).clamp(2, FEW_RANKS), busiest.steps.len().max(1));
    let mut bars = (world > least).then(|| timeline.bars(busiest.rank));
    let wanted = bars.as_ref().map_or(0, Vec::len).div_ceil(all_steps) * steps.saturating_add(1).min(all_steps);
    let count = (most_bars / wanted.max(LEAST_BARS)).max(least).min(world);
    let mut chosen = BTreeSet::new();
    let spread = |count| (0..count).map(move |at| Rank((at * world / count) as u32));
    for rank in
        wish.notable.iter().copied().chain(spread(count.saturating_sub(wish.notable.len()))).chain(spread(count))
    {
        if chosen.len() < count {
            chosen.insert(rank);
        }
    }
    chosen.into_iter().map(|rank| (rank, bars.take_if(|_| rank == busiest.rank))).collect()
}

/// The bar of a rank's call at the parting. Without such a call, it is where the rank stopped.
fn parting(job: &Job, rank: Rank, bars: &[Bar], anchor: Option<CallId>) -> Option<Bar> {
    let anchor = anchor?;
    if anchor.index() >= job.rank(rank).calls.len() {
        return bars.iter().find(|bar| matches!(bar.what, What::Stall | What::End)).copied();
    }
    bars.iter()
        .filter(|bar| bar.what.call().is_some_and(|call| call <= anchor))
        .max_by_key(|bar| bar.what.call())
        .copied()
}

/// From a few ops before a bar to as far beyond it, so that a hang of minutes does not dwarf them.
fn around(bars: &[Bar], middle: Bar) -> [u64; 2] {
    let starts = || bars.iter().filter(|bar| matches!(bar.what, What::Op(_) | What::Graph(_))).map(|bar| bar.start_ns);
    let before = starts().rev().filter(|&at| at < middle.start_ns).take(NEIGHBOURS).last();
    let after = starts().filter(|&at| at > middle.start_ns).take(NEIGHBOURS).last();
    let reach = before.or(after).map_or(middle.end_ns - middle.start_ns, |at| at.abs_diff(middle.start_ns));
    [middle.start_ns.saturating_sub(reach), middle.start_ns.saturating_add(reach)]
}
