//! One fix, as a change to a study's gaps or transfers.

use commtrace_model::{CallId, Transfers};
use commtrace_schemas::{Rank, Site};
use rustc_hash::FxHashMap;

use super::gaps::{Gaps, Track};
use super::{Kind, Study};

/// Ranks or steps are named if they lose this share of what the one that loses most does.
const LEAST_SHARE: f64 = 0.1;

pub(super) struct Edit {
    pub kind: Kind,
    /// By rank, and in order.
    pub changes: Vec<Change>,
    pub transfers: Option<Transfers>,
    /// Empty if it is everybody's.
    pub ranks: Vec<Rank>,
    /// They count from the first of the study.
    pub steps: Vec<usize>,
    pub site: Option<Site>,
    /// The call that ends the gap which loses most.
    pub before: Option<(Rank, CallId)>,
    /// What was seen, as a sentence.
    pub message: String,
}

#[derive(Clone, Copy)]
pub(super) struct Change {
    pub rank: Rank,
    pub gap: u32,
    /// Below 0 for a gap that grows.
    pub cut_ns: i64,
}

impl Edit {
    pub fn of_transfers(kind: Kind, transfers: Transfers) -> Self {
        Self { transfers: Some(transfers), ..Self::new(kind) }
    }

    pub fn new(kind: Kind) -> Self {
        let (changes, transfers, ranks, steps, site, before, message) = Default::default();
        Self { kind, changes, transfers, ranks, steps, site, before, message }
    }

    /// Gives a gap another length.
    pub fn set(&mut self, gaps: &mut Gaps, rank: Rank, gap: usize, ns: u64) {
        let cut_ns = std::mem::replace(&mut gaps[rank.index()][gap], ns).wrapping_sub(ns).cast_signed();
        self.changes.extend((cut_ns != 0).then_some(Change { rank, gap: gap as u32, cut_ns }));
    }

    pub fn apply(&self, gaps: &mut Gaps) {
        for &Change { rank, gap, cut_ns } in &self.changes {
            let ns = &mut gaps[rank.index()][gap as usize];
            *ns = ns.saturating_add_signed(cut_ns.saturating_neg());
        }
    }

    pub fn cuts(&self) -> impl Iterator<Item = Change> + Clone {
        self.changes.iter().copied().filter(|change| change.cut_ns > 0)
    }

    pub fn cut_ns(&self) -> f64 {
        self.cuts().map(|change| change.cut_ns as f64).sum()
    }

    /// No more can be won than the largest cut at each place of each step, on each stage or other class of peers.
    pub fn most_gain_ms(&self, study: &Study<'_>) -> f64 {
        let mut largest = FxHashMap::<_, i64>::default();
        for (Change { rank, cut_ns, .. }, row) in
            self.cuts().filter_map(|it| Some((it, study.table.row(it.rank, it.gap as usize)?)))
        {
            let most = largest.entry((study.peers.class_of[rank.index()], row.step, row.place)).or_default();
            *most = cut_ns.max(*most);
        }
        let sum_ns: f64 = largest.into_values().map(|ns| ns as f64).sum();
        if self.transfers.is_some() { f64::MAX } else { sum_ns / study.steps.len() as f64 / 1e6 }
    }

    /// While its host was held up, a stream ran dry, and its work went unseen. It gets its usual gaps back.
    pub fn refill_streams(&mut self, study: &Study<'_>, gaps: &mut Gaps) {
        let table = &study.table;
        let mut cut = Vec::from_iter(self.cuts().filter_map(|it| {
            Some((it.rank, table.row(it.rank, it.gap as usize).filter(|row| row.track == Track::Host)?.step))
        }));
        cut.sort_unstable();
        cut.dedup();
        let has_streams = |steps: &&[(Rank, u32)]| table.rows(steps[0].0).any(|(_, row)| row.is_queued);
        for steps in cut.chunk_by(|a, b| a.0 == b.0).filter(has_streams) {
            let (rank, usual) = (steps[0].0, table.usual(&gaps[steps[0].0.index()], steps[0].0));
            let rows = steps.iter().flat_map(|&(_, step)| table.in_step(rank, step as usize));
            for (gap, row) in rows.filter(|(_, row)| row.track == Track::Stream && !row.is_queued) {
                let ns = gaps[rank.index()][gap].max(usual[&row.place]);
                self.set(gaps, rank, gap, ns);
            }
        }
    }

    /// Says where it cuts, unless it cuts nothing. The ranks are named if they are no more than half.
    pub fn placed(mut self, study: &Study<'_>) -> Option<Self> {
        let (mut by_rank, mut by_step) = (vec![0.0; study.job.ranks.len()], vec![0.0; study.steps.len()]);
        let rows = self.cuts().filter_map(|it| Some((it, study.table.row(it.rank, it.gap as usize)?)));
        let mut by_place = FxHashMap::<u64, (f64, Option<(Rank, CallId)>)>::default();
        for (Change { rank, cut_ns, .. }, row) in rows {
            by_rank[rank.index()] += cut_ns as f64;
            by_step[row.step as usize] += cut_ns as f64;
            by_place.entry(row.place).or_insert((0.0, row.call.map(|call| (rank, call)))).0 += cut_ns as f64;
        }
        self.before = by_place.into_values().max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(&a.1)))?.1;
        let ranks = Vec::from_iter(leading(&by_rank).map(|rank| Rank(rank as u32)));
        self.ranks = if 2 * ranks.len() <= study.peers.count() { ranks } else { Vec::new() };
        self.steps = leading(&by_step).collect();
        Some(self)
    }
}

/// The places of the values that matter beside the largest.
pub(super) fn leading(values: &[f64]) -> impl Iterator<Item = usize> {
    let least = LEAST_SHARE * values.iter().copied().fold(0.0, f64::max);
    (0..values.len()).filter(move |&at| values[at] > least)
}
