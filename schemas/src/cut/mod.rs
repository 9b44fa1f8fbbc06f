//! A cut through all ranks, after which their ops line up.
//!
//! Collectives meet by their place in their group's order, and messages by theirs in their channel's. Call each of those
//! a *sequence*. Ranks that have dropped their oldest records, or of which only a tail is read, begin at different
//! places in each. A `counts` record says where.
//!
//! Let each rank pick a *point* in its records, and let a sequence's *threshold* be the most ops of it that any rank has
//! before its point. Dropping every op below its threshold then leaves whole meetings, whatever the points were, and a
//! job cannot hang for the loss of whole meetings. An op that is dropped after its rank's point is a *hole*. So the
//! points are only a matter of taste: `choose` prefers ones at the same step mark, and ones without holes. It settles for
//! less in a pipeline that is never empty, or where a rank has skipped an op.
//!
//! `scan` reduces records to what that takes, `ledger` says what a rank loses, and `sieve` drops it. `review` says
//! whether what was dropped can have mattered.

mod choose;
mod ledger;
mod review;
mod scan;
mod sieve;

use ledger::RankCut;
use rayon::prelude::*;
pub use review::LeftOut;
use scan::Scan;
use sieve::Sieve;

use crate::store::Stretch;
use crate::{Entry, Rank, Trace};

/// About what an op takes with its wait, their returns and its times.
const BYTES_AN_OP: u64 = 64;
/// No more than this is read for each op that is wanted, of a rank that issues few.
const MOST_BYTES_AN_OP: u64 = 4096;

pub(crate) struct Cut {
    ranks: Vec<(Stretch, RankCut)>,
    pub left_out: LeftOut,
}

impl Cut {
    /// At the first point that all ranks have. There is none to make if they all have their beginnings.
    pub fn at_common_start(trace: &Trace) -> Option<Self> {
        if !trace.ranks().any(|rank| trace.store.may_begin_late(rank)) {
            return None;
        }
        let begin = |rank| {
            let mut scan = Scan::new(trace, rank, trace.store.stretch(rank, u64::MAX));
            scan.item(0);
            scan
        };
        let scans: Vec<_> = (0..trace.run.world_size).into_par_iter().map(Rank).map(begin).collect();
        scans.iter().any(|scan| !scan.origin.is_beginning()).then(|| Self::through(trace, scans))
    }

    /// Before about the last `ops` ops of the busiest rank. There is none to make if no rank has more.
    pub fn before_last(trace: &Trace, ops: u64) -> Option<Self> {
        let tail = |rank| {
            let (mut bytes, most) = (ops.saturating_mul(BYTES_AN_OP), ops.saturating_mul(MOST_BYTES_AN_OP));
            loop {
                let mut scan = Scan::to_the_end(trace, rank, trace.store.stretch(rank, bytes));
                let found = scan.ops() as u64;
                if found >= ops || !scan.stretch.is_tail || bytes >= most {
                    scan.keep_last(ops as usize);
                    return (scan.stretch.is_tail || found > ops, scan);
                }
                bytes = bytes.saturating_mul((ops / found.max(1) + 1).min(8));
            }
        };
        let (has_more, scans): (Vec<_>, Vec<_>) = (0..trace.run.world_size).into_par_iter().map(Rank).map(tail).unzip();
        has_more.contains(&true).then(|| Self::through(trace, scans))
    }

    fn through(trace: &Trace, scans: Vec<Scan<'_>>) -> Self {
        let (walkers, mut cuts) = choose::points(trace, scans);
        let left_out = review::review(&walkers, &mut cuts);
        Self { ranks: walkers.into_iter().map(|walker| walker.scan.stretch).zip(cuts).collect(), left_out }
    }

    /// Gives what is left of a rank: its counts, the lasting records from before its point, and then the rest.
    pub fn read(&self, trace: &Trace, rank: Rank, visit: &mut impl FnMut(Entry)) {
        let Some((stretch, cut)) = self.ranks.get(rank.index()) else { return };
        let mut sieve = Sieve::new(cut, visit);
        trace.read_stored(rank, (stretch, stretch.parts()), &mut |entry| sieve.pass(entry));
        sieve.finish();
    }
}
