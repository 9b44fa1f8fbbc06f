//! A job in which some ranks do otherwise, so that a suspected fault can be undone and the job run again.

use std::ops::Range;

use commtrace_schemas::Rank;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::{History, Job};
use crate::LaneId;

/// A point among a rank's calls and step marks: how many of each come before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cut {
    pub calls: usize,
    pub marks: usize,
}

/// Replaces a stretch of one lane's calls and marks with copies of others of the same rank.
#[derive(Clone, Debug)]
pub struct Splice {
    pub rank: Rank,
    pub lane: LaneId,
    pub removed: Range<Cut>,
    pub inserted: Vec<Range<Cut>>,
}

/// Which lanes of a stretch are written.
#[derive(Clone, Copy)]
pub(super) enum Lanes {
    All,
    Only(LaneId),
    AllBut(LaneId),
}

impl Lanes {
    pub fn has(self, lane: LaneId) -> bool {
        match self {
            Self::All => true,
            Self::Only(only) => lane == only,
            Self::AllBut(other) => lane != other,
        }
    }
}

impl Job {
    /// Each rank's splices are in order. One that overlaps the one before is left out.
    pub fn spliced(&self, splices: &[Splice]) -> Self {
        let mut by_rank = FxHashMap::<_, Vec<_>>::default();
        splices.iter().for_each(|splice| by_rank.entry(splice.rank).or_default().push(splice));
        Self::build(self.run.clone(), self.groups.values(), self.ranks.par_iter(), |builder, history| {
            let Some(splices) = by_rank.get(&history.rank) else { return history.clone() };
            builder.read(history.rank, |reader| history.write_stretches(&stretches(history, splices), reader))
        })
    }
}

fn stretches(history: &History, splices: &[&Splice]) -> Vec<(Range<Cut>, Lanes)> {
    let (mut all, mut from) = (Vec::new(), Cut::default());
    for Splice { lane, removed, inserted, .. } in splices {
        if removed.start >= from {
            all.push((from..removed.start, Lanes::All));
            all.extend(inserted.iter().map(|stretch| (stretch.clone(), Lanes::Only(*lane))));
            all.push((removed.clone(), Lanes::AllBut(*lane)));
            from = removed.end;
        }
    }
    all.push((from..Cut { calls: history.calls.len(), marks: history.steps.len() }, Lanes::All));
    all
}
